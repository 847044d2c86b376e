"""What an exec's record says of the command: what its wrappers hold, and how it was invoked."""

import posixpath
import re
import shlex
from collections.abc import Sequence

_SHELLS = {"sh", "bash", "dash", "zsh", "ksh", "ash"}
_SANDBOXES = {"bwrap", "codex-linux-sandbox"}
_SCRIPT_OPTIONS = re.compile(r"(-[eilux]++ )*+-[eilux]*+c[eilux]*+( -[eilux]++)*+")
_QUOTED = r"""((?:'[^']*+'|"(?:[^"\\]|\\.)*+"|\\.)++)"""

_CODEX = re.compile(rf"\nexec '[^'\n]*+' -l?c {_QUOTED}\s*+\Z", re.DOTALL)
_CLAUDE = re.compile(rf" && eval {_QUOTED}", re.DOTALL)
_GEMINI = re.compile(r"shopt -u promptvars[a-z ]*+;\s*+")
_GEMINI_BODY = re.compile(r"[{(](.*)[})];?\s?(?:_+code=|exit )", re.DOTALL)


def real_command(program: str, args: Sequence[str], name: str) -> str:
    """A line of shell. `program` is the real path, and `name` what it was called in argument 0."""
    if _base(name) in _SANDBOXES or "--codex-run-as-process-setup" in args[1:2]:
        if len(args) > 3 and _is_shell_call(args[-3], args[-3:]):
            return _peel(args[-1])
        if "--" in args[:-1]:
            return shlex.join(args[args.index("--") + 1 :])
    return _peel(args[-1]) if _is_shell_call(program, args) else shlex.join(args)


def invoked_path(program: str, args: Sequence[str], cwd: str) -> str:
    """The log has no invoked path. A bare name most often leads to a link beside its target."""
    name = args[0] if args else ""
    if not name:
        return program
    directory = cwd if "/" in name else program.rpartition("/")[0]
    return posixpath.normpath(name if name[0] == "/" else f"{directory}/{name}")


def _is_shell_call(program: str, args: Sequence[str]) -> bool:
    """Whether the last argument is a script, and nothing else bears on what is run."""
    return _base(program) in _SHELLS and bool(_SCRIPT_OPTIONS.fullmatch(" ".join(args[1:-1])))


def _peel(script: str) -> str:
    if start := _GEMINI.match(script):
        body = _GEMINI_BODY.match(script, start.end())
        return body[1].strip().removesuffix(";") if body else script[start.end() :]
    if "shell_snapshots/" in script or "__CODEX_" in script:
        quoted = _CODEX.match(script, script.find("\nexec '"))
    else:
        quoted = _CLAUDE.search(script) if "shell-snapshots/" in script else None
    return shlex.split(quoted[1])[0] if quoted else script


def _base(path: str) -> str:
    return path.rpartition("/")[2]
