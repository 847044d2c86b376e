"""Replaces secret values, and never the shell syntax around them.

An agent chooses its own arguments, so whatever is replaced is also a place to hide. A value
therefore ends at the first character that a shell acts on, inside quotes as well: whether they
are quotes depends on who parses them.

Arguments are searched as one text, joined by NUL, so that one pattern serves both an argument
list and a `sh -c` script. Every pattern consumes what it scans or bounds how far it looks,
which keeps the time linear.
"""

import re
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator
from itertools import chain, repeat

from ebpf_agent.audit.secret_names import STEMS, is_secret_name

REDACTED = "[REDACTED]"

_Spans = Iterator[tuple[int, int]]
_Finder = Callable[[str], _Spans]


def redact(text: str) -> str:
    """The text with each secret value replaced."""
    lowered = text.lower()
    if not _ANY_HINT.search(lowered):
        return text
    finders = {find for hint, find in _HINTS if hint in lowered}
    pieces: list[str] = []
    done = 0
    for start, end in sorted(span for find in finders for span in find(text)):
        if start >= done:
            pieces += text[done:start], REDACTED
        done = max(done, end)
    return "".join(pieces) + text[done:]


def redact_args(args: list[str]) -> list[str]:
    """The same for a program's arguments, which hold no NUL. A clean list is not copied."""
    joined = "\0".join(args)
    redacted = redact(joined)
    return args if redacted == joined else redacted.split("\0")


def redactions(texts: Collection[str]) -> dict[str, str]:
    """The texts that may hold a secret, each with what to store. One search clears most batches."""
    # Paths share their directories, and no hint but "://" has a slash.
    parts = set(chain.from_iterable(map(str.rpartition, texts, repeat("/"))))
    distinct = "\0".join(parts).lower()
    if ":/\0" not in distinct + "\0" and not _ANY_HINT.search(distinct):
        return {}
    return {text: redacted for text in texts if (redacted := redact(text)) is not text}


_GAP = r"(?:\0|(?:[ \t]|\\\n)++)"  # between two arguments, or two words of a script
_END = r"(?![^\0])"  # of an argument, where it may have been cut off
_QUOTE = r"""(?:\\{0,7}["'])"""
_INERT = r"""(?:[^\s\0;&|<>(){}`$\\"']|\$(?![({\["']|IFS))"""
_PATH = r"(?:~|\.\.?)/|/[a-z]{3,}(?![\w+])"
_NO_SECRET = rf"[$=:]|{_PATH}|(?i:true|false|none|null|\d)(?!{_INERT})"
# Further words count only if they are quoted together and hold no option or path.
_WORDS = rf"{_INERT}++(?:\ (?!-)(?:(?!/){_INERT})++)++(?={_QUOTE}|{_END})"
_VALUE = rf"""{_QUOTE}?(?!{_NO_SECRET})(?P<secret>(?<=["'\0]){_WORDS}|{_INERT}+(?<!,))"""


def _matches(pattern: str, within: str | None = None) -> _Finder:
    """Finds the group `secret`: anywhere, or only inside the matches of another pattern."""
    inner = re.compile(pattern, re.VERBOSE)
    outer = re.compile(within or r"(?s).+", re.VERBOSE)

    def find(text: str) -> _Spans:
        for region in outer.finditer(text):
            for match in inner.finditer(text, *region.span()):
                if match["secret"]:
                    yield match.span("secret")

    return find


def _command(name: str) -> str:
    """Matches a program with its arguments, in a list or up to the next command of a script."""
    return rf"""(?<![\w.-])(?:{name})
        (?: \0(?s:.*) | [ \t](?: "[^"\0]*+" | '[^'\0]*+' | \\\n | [^;&|\n\0] )*+ )"""


# These also begin ordinary names, such as sk-learn and npm_config, so the rest must look random.
_PLAIN_PREFIX = "(?:sk-|gsk_|xai-|pplx-|hf_|npm_)"
_tokens = _matches(
    rf"""(?<![A-Za-z0-9])(?P<secret>
        (?: gh[pousr]_ | github_pat_ | glpat- | xox[abeprs]- | xapp- | [rs]k_(?:live|test)_
          | sk-(?:ant|proj|or|svcacct|admin)- | whsec_ | pypi-AgE | AIza | ya29\. | GOCSPX-
          | hvs\. | dckr_pat_ | do[opr]_v1_ | AGE-SECRET-KEY- )
        (?: [\w-]{{16,}}+ | [\w-]{{4,}}+{_END} )
      | A[KS]IA (?: [A-Z0-9]{{16}}\b | (?<!/....)[A-Z0-9]{{4,15}}{_END} )
      | eyJ[\w-]{{8,}}+ (?:\.[\w-]*+){{0,4}}
      | {_PLAIN_PREFIX} [A-Za-z0-9]{{20}}[\w-]*+
      | (?<!/){_PLAIN_PREFIX} (?=[a-z-]{{0,20}}[A-Z0-9])
        (?: [A-Za-z0-9-]{{20}}[\w-]*+ | [A-Za-z0-9]{{6,}}+{_END} )
    )"""
)
_bearer_tokens = _matches(r"\b(?i:bearer)\ (?P<secret>(?=[a-z]{0,20}[A-Z0-9_.-])[\w.~+/=-]{8,})")
_private_keys = _matches(
    rf"""\\[nr] | (?={_PATH})[\w/]++ | (?P<secret>
        [A-Za-z0-9+/=]{{16,}}+
      | (?<![-:])(?=[a-z+/]*+[A-Z0-9=]) [A-Za-z0-9+/=]++ (?=[\s\0\\nr]{{0,8}}-----END|{_END})
    ) | [A-Za-z0-9+/=]++""",
    within=r"-----BEGIN[ \0A-Z0-9]{1,20}PRIVATE[ \0]KEY(?s:.*?)(?:-----END|\Z)",
)
_url_passwords = _matches(
    rf"""://[^\s\0/:@\[]*+:(?!\$)(?P<secret>
        (?:(?!/){_INERT})+(?=@)
      | (?!\d{{1,5}}\b)
        (?: (?:(?![@:]){_INERT})++(?=@) | (?:(?!/){_INERT})++(?={_END}|[^\s\0/]*@) )
    )""",
    within=r"(?<!docker)://[^\s\0]++",
)
_url_tokens = _matches(r"https?://(?P<secret>[\w-]{20,}+)(?::[\w-]*+)?@")
_url_signatures = _matches(rf"[?&](?:key|sig)={_VALUE}")
_webhooks = _matches(
    r"(?:hooks\.slack\.com/services|discord\.com/api/webhooks)/(?P<secret>[\w/-]+)"
)
_COOKIE_LIST = re.compile(
    rf"(?:(?i:cookie)(?:{_QUOTE}?:\ *+|{_GAP})|(?<=[\0 ])-b{_GAP}){_QUOTE}?[\w.-]++="
)
_cookies = _matches(
    rf"=(?P<secret>(?!\$|{_PATH}){_INERT}++)",
    within=rf"{_COOKIE_LIST.pattern}{_INERT}*+(?:;\ ?[\w.-]++={_INERT}*+)*+",
)
_curl_users = _matches(
    rf"""(?<=[\0 \t])(?: -[a-zA-Z]{{0,8}}?[uU]{_GAP}? | --(?:proxy-)?user(?:=|{_GAP}) )
        {_QUOTE}?(?: [^\s\0:]*+:{_VALUE} | [^\s\0:]*+ )""",
    within=_command("curl"),
)
_mysql_passwords = _matches(
    rf"(?<=[\0 \t])-p(?!\d+:\d){_VALUE}", within=_command(r"(?:mysql|mariadb)[a-z-]{0,12}")
)
_login_passwords = _matches(
    rf"(?<=[\0 \t])-p(?:=|{_GAP})?{_VALUE}",
    within=_command(
        rf"""(?:docker|podman|buildah|skopeo|nerdctl|oras|helm{_GAP}registry|az|oc){_GAP}login
           | mongo(?:sh|dump|restore)"""
    ),
)
_redis_passwords = _matches(rf"(?<=[\0 \t])-a{_GAP}{_VALUE}", within=_command("redis-cli"))
# Only its own options: a later -p is ssh's port.
_sshpass_passwords = _matches(rf"sshpass(?:{_GAP}-v)?{_GAP}-v?p{_GAP}?{_VALUE}")

_NAME = re.compile(rf"(?<![\w./-])(?=[\w.-]*?(?i:{'|'.join(STEMS)}))[\w.-]++")
_SCHEME = r"(?:(?i:bearer|basic|token)|[A-Z][A-Za-z-]{1,20})\ ++"
_ASSIGNED = re.compile(rf"(?:=|\ +=\ +){_VALUE}")
_MEMBER = re.compile(rf"{_QUOTE}\]?\ *+[:=]\ *+{_VALUE}")
_REST_OF_ARGUMENT = re.compile(rf"=(?!{_NO_SECRET})(?P<secret>{_WORDS})")
_HEADER = re.compile(rf":\ *+{_VALUE}")
_AUTHORIZATION = re.compile(rf"{_QUOTE}?[:=]\ *+(?:{_QUOTE}?{_SCHEME})?+{_VALUE}")
_LABELLED = re.compile(rf":\ ++{_VALUE}")
_RANDOM_LABELLED = re.compile(rf""":\ ++(?=["']|[A-Za-z_-]{{0,40}}\d){_VALUE}""")
_NEXT_WORD = re.compile(rf"{_GAP}(?!--|-\w?(?!{_INERT})){_VALUE}")


def _named_values(text: str) -> _Spans:
    """Finds what follows a secret's name: in an option, assignment, header or JSON member."""
    position = 0
    while name := _NAME.search(text, position):
        position = name.end()
        if not is_secret_name(name[0]) or _COOKIE_LIST.match(text, name.end() - len("cookie")):
            continue
        before = text[max(0, name.start() - 4) : name.start()]
        for form in _forms(name[0].lower(), before):
            if value := form.match(text, position):
                yield value.span("secret")
                position = value.end()
                break


def _forms(name: str, before: str) -> tuple[re.Pattern[str], ...]:
    """The ways in which a value may follow this name."""
    if name.endswith("authorization"):
        return _AUTHORIZATION, _NEXT_WORD if name.startswith("-") else _MEMBER
    if name.startswith("--") and before.endswith("\0"):
        return _REST_OF_ARGUMENT, _ASSIGNED, _NEXT_WORD
    if name.startswith("-") or before in ("set ", "set\0"):
        return _ASSIGNED, _NEXT_WORD, _HEADER
    if name.startswith(("x-", "api", "private-")):
        return _ASSIGNED, _MEMBER, _HEADER
    if name in ("auth", "token", "secret", "signature", "pass", "credentials", "cookie"):
        return _ASSIGNED, _MEMBER, _RANDOM_LABELLED  # also prose: "auth: fix the redirect"
    return _ASSIGNED, _MEMBER, _LABELLED


# A finder runs only if the text holds one of its hints, and most text holds none.
_TOKEN_HINTS = (
    "ghp_ gho_ ghu_ ghs_ ghr_ github_pat_ glpat- xox xapp- k_live_ k_test_ sk- whsec_ pypi-age"
    " aiza ya29. gocspx- hvs. dckr_pat_ _v1_ age-secret akia asia eyj gsk_ xai- pplx- hf_ npm_"
)
_HINTS: list[tuple[str, _Finder]] = [
    *((hint, _tokens) for hint in _TOKEN_HINTS.split()),
    *((stem, _named_values) for stem in STEMS),
    ("bearer", _bearer_tokens),
    ("-----begin", _private_keys),
    ("://", _url_passwords),
    ("@", _url_tokens),
    ("hooks", _webhooks),
    ("key=", _url_signatures),
    ("sig=", _url_signatures),
    ("cookie", _cookies),
    ("curl", _cookies),
    ("curl", _curl_users),
    ("mysql", _mysql_passwords),
    ("mariadb", _mysql_passwords),
    ("login", _login_passwords),
    ("mongo", _login_passwords),
    ("redis-cli", _redis_passwords),
    ("sshpass", _sshpass_passwords),
]


def _any_of(words: Iterable[str]) -> re.Pattern[str]:
    """Enters each word at its rarest character, so that `re` skips most of a text untried."""
    branches: defaultdict[str, list[str]] = defaultdict(list)
    for word in dict.fromkeys(words):
        rarest = max(word, key="/.etsaoinrlcudpmhgbfwy-_vk:@=xjqz".find)
        at = word.index(rarest) + 1
        branches[re.escape(rarest)].append(f"{re.escape(word[at:])}(?<={re.escape(word)})")
    return re.compile("|".join(f"{key}(?:{'|'.join(rest)})" for key, rest in branches.items()))


_ANY_HINT = _any_of(hint for hint, _ in _HINTS)
