"""`report`: the page, as text and in a browser."""

import pytest

from tools.programs.browser import CHROMIUM, DRIVER

HOSTILE = "</script><!--<img src=x onerror=alert(1)>\"'{{7*7}}\x1b\n\udcff\u202e"
SHOWN = "</script><!--<img src=x onerror=alert(1)>\"'{{7*7}}\\x1b\\n\\xff\\u202e"


@pytest.fixture
def page(daemon, cli, tmp_path):
    """The report on a run with hostile text in every place, and this many more events."""

    def write(events):
        lead = daemon.add("lead")
        helper = daemon.add(HOSTILE, under=lead)
        daemon.act(lead, op="start", target="coding")
        daemon.act(lead, op="exec", pid=1, target="/bin/agent", args=["agent"])
        daemon.act(helper, op="exec", pid=2, ppid=1, target="/bin/sh", args=["sh", "-c", HOSTILE])
        texts = dict.fromkeys(["rule", "reason", "source", "profile"], HOSTILE)
        daemon.refuse(helper, f"/{HOSTILE}", pid=2, ppid=1, count=3, **texts)
        daemon.refuse(helper, "192.0.2.1:443", op="connect", host=HOSTILE, enforced=False)
        daemon.act(lead, op="yet-unknown", more={"error": 1, "done": 2})
        for n in range(events // 2):
            daemon.act(
                lead, op="exec", pid=n + 9, ppid=n + 8, target="/bin/cc", args=["cc", f"{n}"]
            )
            daemon.act(lead, op="write", target=f"/w/{n % 999}/file-{n}.o")
        daemon.refuse(daemon.add("other"), "/not-ours")
        result = cli("report", "--agent", "lead", "--html", tmp_path / "page.html")
        assert (result.returncode, result.stderr) == (0, "")
        return tmp_path / "page.html"

    return write


def test_the_page_holds_the_run_and_no_markup_of_the_agents(page):
    text = page(3000).read_text()
    assert "<img" not in text and text.count("</script>") == 2
    assert text.replace("\n", "").isprintable()
    assert "file-1499.o" in text and "not-ours" not in text


def test_an_unknown_agent_leaves_no_file(daemon, cli, tmp_path):
    result = cli("report", "--agent", "nobody", "--html", tmp_path / "page.html")
    assert (result.returncode, list(tmp_path.glob("*.html"))) == (1, [])
    assert "no agent of yours called 'nobody'" in result.stderr


@pytest.fixture
def browser():
    from selenium import webdriver

    options = webdriver.ChromeOptions()
    options.binary_location = CHROMIUM
    # Containers have no room for its sandbox. It opens only our file, and resolves no name.
    for flag in "--headless", "--no-sandbox", "--host-resolver-rules=MAP * ~NOTFOUND":
        options.add_argument(flag)
    options.set_capability("goog:loggingPrefs", {"browser": "ALL"})
    with webdriver.Chrome(options, webdriver.ChromeService(DRIVER)) as driver:
        yield driver


@pytest.mark.slow
def test_a_hundred_thousand_events_in_a_browser(page, browser):
    def find(selector):
        return browser.find_element("css selector", selector)

    def evaluate(expression):
        return browser.execute_script(f"return {expression}")

    browser.get(page(100_000).as_uri())
    assert browser.get_log("browser") == []  # no error, and nothing that the CSP had to stop
    assert evaluate("performance.getEntriesByType('resource').length + document.images.length") == 0
    assert evaluate("document.querySelectorAll('*').length") < 30_000
    for section in "violations", "lineage", "processes", "hosts", "events":
        assert SHOWN in find(f"#{section}").text
    assert (find("dl .refused dd").text, find("dl .flagged dd").text) == ("3", "1")

    find("#more").click()
    assert find("#found").text == "400 of 100,006"
    find("#search").send_keys("WRITE file-49999.")
    assert find("#found").text == "1 of 1" and "file-49999.o" in find("#list").text
    find("#search").clear()
    find("#only").click()
    assert find("#found").text == "2 of 2"

    colours = set()
    for scheme in "light", "dark":
        features = [{"name": "prefers-color-scheme", "value": scheme}]
        browser.execute_cdp_cmd("Emulation.setEmulatedMedia", {"features": features})
        colours.add(find("body").value_of_css_property("background-color"))
    assert len(colours) == 2
    browser.set_window_size(500, 800)
    assert evaluate("document.documentElement.scrollWidth <= innerWidth")
