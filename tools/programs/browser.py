"""Chromium, in which the slow tests open the report."""

from tools import apt

CHROMIUM = "/usr/bin/chromium"
DRIVER = "/usr/bin/chromedriver"


def fetch(*, everything: bool) -> None:
    if everything:
        apt.install(["chromium", "chromium-driver"])
