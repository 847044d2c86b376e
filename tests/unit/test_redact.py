import random
import re
import shlex

import pytest

from ebpf_agent.audit.redact import REDACTED, redact, redact_args, redactions

SECRET = "hunter" + "2Xy9"
RANDOM = "aB3dE6gH9" + "jK2mN5pQ8sT1vW4yZ7bC0eF3hJ6"
KEY_LINE = "MIIEvQ" + RANDOM + "+/" + RANDOM[:20]
BEGIN, END = (f"-----{word} RSA PRIVATE" + " KEY-----" for word in ("BEGIN", "END"))

PREFIXES = "ghp_ gho_ ghs_ github_pat_ glpat- xoxb- xapp- sk- sk-ant-api03- sk-proj- sk_live_"
PREFIXES += " rk_test_ whsec_ pypi-AgE AIza ya29. GOCSPX- hvs. dckr_pat_ dop_v1_ AGE-SECRET-KEY-"
PREFIXES += " gsk_ xai- pplx- hf_ npm_"
TOKENS = [
    *(prefix + RANDOM for prefix in PREFIXES.split()),
    "AKIA" + "A1B2C3D4E5F6G7H8",
    "eyJ" + f"hbGciOiJIUzI1NiJ9.{RANDOM}.{RANDOM}",
]

# § stands for the secret.
COMMANDS = [
    "tool --password § --verbose",
    "tool --token=§ next",
    "tool --api-key §",
    "tool -password §",
    "tool --client-secret §",
    "env GITHUB_TOKEN=§ make",
    "env PGPASSWORD=§ MYSQL_PWD=§ DB_PASS=§ OPENAI_KEY=§ SECRET_KEY_BASE=§ psql",
    "java -Dspring.datasource.password=§",
    "docker run --env=API_KEY=§ image",
    "kubectl create secret generic db --from-literal=password=§",
    "aws configure set aws_secret_access_key §",
    "npm config set //npm.example.com/:_authToken=§",
    """curl -d '{"user": "bob", "password": "§", "apiKey":"§"}' example.com""",
    r"""curl -d '{\"access_token\":\"§\"}'""",
    """node -e 'f({"Authorization": "Bearer §"})'""",
    """python -c 'os.environ["API_KEY"] = "§"; login(password="§")'""",
    "curl 'https://example.com/a?x=1&access_token=§&key=§&sig=§&page=2'",
    "git clone https://bob:§@example.com/repo.git",
    "psql postgres://bob:§@db.example.com:5432/app",
    "worker redis://:§@example.com",
    "curl -H 'Authorization: Bearer §' example.com",
    "curl -H 'authorization: token §' example.com",
    "curl -H 'Proxy-Authorization: Basic §' example.com",
    "curl -H 'Authorization: §' example.com",
    "curl '-HAuthorization: Basic §' '-HX-Api-Key: §' example.com",
    "curl -H 'X-Api-Key: §' -H PRIVATE-TOKEN:§ example.com",
    "curl -H 'Cookie: session=§; other=§' example.com",
    "curl -b 'session=§; other=§' example.com",
    "curl --cookie 'session=§; other=§' example.com",
    "curl -u bob:§ example.com",
    "/usr/bin/curl 'https://example.com/?a&b' -sSu bob:§",
    "curl -ubob:§ --proxy-user bob:§",
    "mysql -u root -p§ app",
    "sshpass -p § ssh -p 2222 example.com",
    "docker login -u bob -p § example.com",
    "redis-cli -a § ping",
    "echo 'password: §'",
]
ORDINARY = [
    "mkdir -p x",
    "llm --max-tokens 5 --tokenizer bpe --token-budget 100",
    "tool --password-file f --password-stdin x --no-password db",
    "tool --password --verbose",
    "git checkout 3c87cee1f0b2a4d6e8f0a1b2c3d4e5f60718293a",
    "git commit --author=Bob -m 'auth: fix the token refresh'",
    "cat /srv/secrets/token.txt /data/token=abc/part.csv /etc/passwd",
    "cat /src/task-0123456789abcdefghijklmnop/sk-learn-examples-for-beginners",
    "ls /sales/ASIAPACIFIC /src/npm_modules1 /docs/sk-2027-report-for-the-board",
    "pip install hf_transfer sk-learn",
    "env PWD=/a npm_config_cache=x TOKEN_FILE=t MAX_TOKENS=5 SSH_AUTH_SOCK=s USE_AUTH=true x",
    "env GOOGLE_APPLICATION_CREDENTIALS=/etc/app.json tool --private-key ./id",
    "sort --key=2 -u a:b",
    "kill --sig TERM",
    "docker run -p 80:80 -u 1000:1000 my-secret:latest",
    "docker run --name mysql -p3306:3306 image",
    "mysql -p app",
    "curl -u bob http://example.com:8080/@scope/x http://[::1]:80 http://example.com:80",
    "git clone ssh://git@example.com:22/repo.git",
    "skopeo inspect docker://alpine:latest",
    "pytest tests/test_token.py::test_token",
]


@pytest.mark.parametrize("command", COMMANDS)
def test_a_secret_is_replaced_in_arguments_and_in_a_script(command: str) -> None:
    before, after = command.replace("§", SECRET), command.replace("§", REDACTED)
    assert redact_args(shlex.split(before)) == shlex.split(after)
    assert redact_args(["sh", "-c", f"cd x && {before}; ls"])[2] == f"cd x && {after}; ls"
    assert redact(after) == after


def test_the_search_of_a_batch_misses_nothing() -> None:
    texts = [command.replace("§", SECRET) for command in COMMANDS] + [f"/{t}/a" for t in TOKENS]
    for text in [*texts, f"db://bob:{SECRET}", f"DB://bob:{SECRET}/a"]:
        assert redactions({"/a/b", text}).get(text, text) == redact(text)
    assert redactions({"/a/b", "/a/key"}) == {}


@pytest.mark.parametrize("command", ORDINARY)
def test_ordinary_arguments_stay(command: str) -> None:
    assert redact_args(shlex.split(command)) == shlex.split(command)
    assert redact(command) == command


@pytest.mark.parametrize("token", TOKENS, ids=lambda token: token[:6])
def test_a_token_is_known_by_its_shape_even_when_cut_off(token: str) -> None:
    assert redact(f"echo {token} done") == f"echo {REDACTED} done"
    assert redact_args(["echo", token[:19]]) == ["echo", REDACTED]


@pytest.mark.parametrize(
    "start", ["https://bob:", '{"password": "', "Authorization: Bearer ", f"{BEGIN}\n"]
)
def test_a_value_that_is_cut_off(start: str) -> None:
    assert redact_args(["x", start + SECRET]) == ["x", start + REDACTED]


@pytest.mark.parametrize("newline", ["\n", "\r\n", "\\n", " "])
def test_a_private_key(newline: str) -> None:
    key = newline.join([BEGIN, KEY_LINE, KEY_LINE, "aB3=", END])
    assert redact(key) == newline.join([BEGIN, REDACTED, REDACTED, REDACTED, END])


@pytest.mark.parametrize(
    "secret", ["correct horse battery", "p@ss:w0rd!#%", "Pa$$w0rd", "pä\udcff"]
)
def test_awkward_passwords(secret: str) -> None:
    assert redact_args(["x", "--password", secret, "y"]) == ["x", "--password", REDACTED, "y"]
    assert redact_args(["x", f"--password={secret}"]) == ["x", f"--password={REDACTED}"]
    assert redact(f"x --password '{secret}' y") == f"x --password '{REDACTED}' y"


def test_awkward_url_credentials() -> None:
    for password in "p@ss", "12345", "ab/cd":
        assert redact(f"ftp://u:{password}@example.com/a") == f"ftp://u:{REDACTED}@example.com/a"
    assert redact(f"https://{RANDOM}@example.com") == f"https://{REDACTED}@example.com"


@pytest.mark.parametrize(
    "payload",
    ["; rm -rf /", "$(rm -rf /)", "`reboot`", "|sh", "&&reboot", "\nreboot\n", ">x", "${IFS}rm"],
)
def test_no_command_hides_in_a_value(payload: str) -> None:
    for command in [*COMMANDS, f"echo '{BEGIN}\n§\n{END}'"]:
        for value in payload, SECRET + payload:
            script = command.replace("§", value)
            assert redact(script).count(payload) == script.count(payload), script
            args = [arg.replace("§", value) for arg in shlex.split(command)]
            assert "".join(redact_args(args)).count(payload) == script.count(payload), args


@pytest.mark.parametrize(
    "script",
    [
        "TOKEN= rm -rf x",
        "TOKEN=$OTHER rm -rf x",
        'X="TOKEN="a rm -rf x""',
        "TOKEN=a rm -rf x",
        "tool --password\nrm -rf x",
        f"# {BEGIN}\nrm -rf x\n# {END}",
    ],
)
def test_no_command_hides_after_a_value(script: str) -> None:
    assert "rm -rf x" in redact_args(["sh", "-c", script])[2]


def test_random_text_keeps_its_shell_syntax_and_its_argument_count() -> None:
    rng = random.Random(1)
    pieces = [*" ".join(COMMANDS).replace("§", " ").split(), *TOKENS, BEGIN, END, KEY_LINE]
    pieces += [*" ;&|<>()`\n'\"\\=:@", "$(", "${"] * 10
    syntax = re.compile(r"""[;&|<>()`\n'"\\]|\$[({]""").findall
    for _ in range(3000):
        args = ["".join(rng.choices(pieces, k=rng.randrange(8))) for _ in range(rng.randrange(6))]
        assert [*map(syntax, redact_args(args))] == [*map(syntax, args)], args
