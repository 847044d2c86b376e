"""Whether an option, variable, header or member is named like one that holds a secret."""

import re

# Every secret name contains one of these, in some letter case.
STEMS = ("pass", "pwd", "secret", "token", "key", "auth", "credential", "sig", "cookie")

_ENDS_IN_SECRET = re.compile(
    r"""(?: pass(?:word|wd|phrase) | secret | token | credentials? | authorization | cookie
          | (?:^|[_.-]) (?: pass(?:in|out)? | auth | signature )
          | [_.-]pwd | (?:ssh|store|key|require)pass
          | (?: api | access | account | app | auth | client | encryption | license | master
              | private | secret | session | signing | subscription ) [_.-]? key
        ) [_-]? \d* \Z""",
    re.VERBOSE | re.IGNORECASE,
)
# Environment variables take suffixes (`TOKEN_PROD`), and their `_KEY` is seldom a sort key.
_SECRET_VARIABLE = re.compile(r"(?:^|_)(?:PASSWORD|SECRET|TOKEN)_|_KEY\Z")
_ABOUT_A_SECRET = re.compile(
    r"""^-+ (?:no|ask|with|use|show|print|prompt|skip) -
      | (?:^|[_.-]) (?:public|cache|max|bos|eos|pad) [_.-]? (?:key|token) \Z
      | _ (?: file | path | dir | url | uri | endpoint | name | id | arn | type | limit | count
            | budget | length | ttl | expiry | timeout | enabled | command | store ) \Z""",
    re.VERBOSE | re.IGNORECASE,
)


def is_secret_name(name: str) -> bool:
    """True for `--password` and `GITHUB_TOKEN`; false for `--password-file` and `max_tokens`."""
    return bool(
        (_ENDS_IN_SECRET.search(name) or _SECRET_VARIABLE.search(name))
        and not _ABOUT_A_SECRET.search(name)
    )
