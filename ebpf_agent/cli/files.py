"""Writes a file in a directory that an agent may have had its hands on."""

import os
import stat
from contextlib import suppress
from pathlib import Path

from ebpf_agent.errors import Error, InputError

_DIRECTORY = os.O_PATH | os.O_DIRECTORY | os.O_NOFOLLOW


def destination(name: str) -> Path:
    """Resolves the links that lead to the file's directory. `replace` follows no others."""
    directory = Path(os.path.realpath(Path(name).parent))
    path = directory / Path(name).name
    if name == "-":
        raise InputError("standard output is the command's; name a file")
    if name.endswith("/") or (path.is_dir() and not path.is_symlink()):
        raise InputError(f"{name} is a directory; name a file in it")
    if directory == Path("/dev") or directory.is_relative_to("/proc") or _is_device(path):
        raise InputError(f"{name} is a device; name a file")
    if not directory.is_dir():
        raise InputError(f"can't write {name}: there is no directory {directory}")
    if not os.access(directory, os.W_OK):
        raise InputError(f"can't write {name}: {directory} is not writable")
    return path


def replace(path: Path, data: bytes) -> None:
    """Puts a new file in the place of whatever has its name: a link is replaced, not followed."""
    draft = f".ebpf-agent-{os.urandom(8).hex()}"
    directory = os.open("/", _DIRECTORY)
    try:
        for name in path.parent.parts[1:]:
            above, directory = directory, os.open(name, _DIRECTORY, dir_fd=directory)
            os.close(above)
        created = os.open(draft, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o666, dir_fd=directory)
        with os.fdopen(created, "wb") as file:
            file.write(data)
        os.replace(draft, path.name, src_dir_fd=directory, dst_dir_fd=directory)
    except OSError as error:
        with suppress(OSError):
            os.unlink(draft, dir_fd=directory)
        swapped = isinstance(error, NotADirectoryError)
        cause = "a link or a file has taken its directory's place" if swapped else error.strerror
        raise Error(f"can't write {path}: {cause}") from None
    finally:
        os.close(directory)


def _is_device(path: Path) -> bool:
    try:
        return stat.S_IFMT(path.lstat().st_mode) in (stat.S_IFCHR, stat.S_IFBLK)
    except OSError:
        return False
