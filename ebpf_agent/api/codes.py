"""Errors under the names of gRPC status codes, which is how they cross either socket."""

from ebpf_agent.errors import Error, ForbiddenError, InputError, NotFoundError

_KINDS: dict[str, type[Error]] = {
    "INVALID_ARGUMENT": InputError,
    "NOT_FOUND": NotFoundError,
    "PERMISSION_DENIED": ForbiddenError,
    "FAILED_PRECONDITION": Error,
}

INSIDE_AGENT = (
    "a process inside an agent may only use `ebpf-agent run`, `why` and `report`; "
    "do this outside the agent"
)
INTERNAL = "the daemon failed at this request; its log has the details"
HUNG_UP = "the daemon closed the connection; see its log, and check it with `ebpf-agent status`"


def code_of(error: Error) -> str:
    return next(code for code, kind in _KINDS.items() if isinstance(error, kind))


def error_of(code: str, message: str) -> Error:
    return _KINDS.get(code, Error)(message)
