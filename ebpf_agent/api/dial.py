"""Connects to a socket of the daemon, or says plainly why that can't be done."""

import socket
from pathlib import Path

from ebpf_agent.api.codes import INSIDE_AGENT
from ebpf_agent.errors import Error, ForbiddenError


class UnavailableError(Error):
    """No daemon answers, though one may later."""


def dial(path: Path, timeout: float) -> socket.socket:
    connection = socket.socket(socket.AF_UNIX)
    connection.settimeout(timeout)
    try:
        connection.connect(str(path))
    except OSError as error:
        connection.close()
        raise _explain(path, error) from None
    return connection


def _explain(path: Path, error: OSError) -> Error:
    if isinstance(error, FileNotFoundError | ConnectionRefusedError):
        return UnavailableError(
            f"the daemon is not running (nothing listens on {path}); "
            "start it with `sudo ebpf-agent daemon`"
        )
    if isinstance(error, PermissionError):
        try:
            path.stat()
        except OSError:
            return ForbiddenError(f"can't reach {path}; ask root to open its directory to you")
        # The socket's mode admits everybody, so it was the daemon's hook that refused.
        return ForbiddenError(INSIDE_AGENT)
    return UnavailableError(f"can't connect to the daemon at {path}: {error.strerror or error}")
