"""Forks a child and stands in for it, towards the shell and whoever sends signals."""

import math
import os
import signal
import sys
import time
from collections.abc import Callable
from contextlib import suppress

GRACE = 2  # seconds that the daemon has to enforce a timeout before we do

_CAUGHT = signal.valid_signals() - {signal.SIGKILL, signal.SIGSTOP}
_KILLED = 128 + signal.SIGKILL


def supervise(
    start: Callable[[], int], forked: Callable[[], None], timeout: float | None, on_crash: int
) -> int:
    """Calls `start` in a child, to exec or return a status. Returns that as a shell would.

    `forked` is called in the parent, once the child exists and with all signals blocked.

    Raises TimeoutError if the child was killed for running too long. Signals stay blocked
    afterwards, so that a late one can't replace the status.
    """
    deadline = time.monotonic() + (timeout or math.inf)
    mask = signal.pthread_sigmask(signal.SIG_BLOCK, _CAUGHT)
    on_child = signal.signal(signal.SIGCHLD, signal.SIG_DFL)  # If ignored, there is no status.
    child = os.fork()
    if child == 0:
        try:
            signal.signal(signal.SIGCHLD, on_child)
            if signal.getsignal(signal.SIGINT) is signal.default_int_handler:
                signal.signal(signal.SIGINT, signal.SIG_DFL)
            signal.pthread_sigmask(signal.SIG_SETMASK, mask)
            os._exit(start())
        except BaseException as error:
            sys.excepthook(type(error), error, error.__traceback__)
        finally:
            os._exit(on_crash)
    forked()
    if timeout:
        signal.setitimer(signal.ITIMER_REAL, min(timeout + GRACE, 2**31))  # wakes _wait
    status = _wait(child, deadline + GRACE)
    if status == _KILLED and time.monotonic() >= deadline:
        raise TimeoutError
    return status


def _wait(child: int, deadline: float) -> int:
    suspending = False
    while True:
        info = signal.sigwaitinfo(_CAUGHT)
        if time.monotonic() >= deadline:
            _send(child, signal.SIGKILL)
        if info.si_signo != signal.SIGCHLD:
            suspending |= info.si_signo == signal.SIGTSTP
            _forward(child, info)
            continue
        changed, status = os.waitpid(child, os.WNOHANG | os.WUNTRACED)
        if not changed:
            continue
        if not os.WIFSTOPPED(status):
            code = os.waitstatus_to_exitcode(status)
            return code if code >= 0 else 128 - code
        # The shell waits for us, so job control must stop us too. A bare SIGSTOP is not job
        # control, and whoever sent it will continue only the child.
        if os.WSTOPSIG(status) != signal.SIGSTOP:
            _stop(os.WSTOPSIG(status))
        elif suspending or signal.SIGTSTP in signal.sigpending():
            _stop(signal.SIGTSTP)
        suspending = False


def _forward(child: int, info: signal.struct_siginfo) -> None:
    if info.si_code <= 0:  # from a process
        if info.si_pid != child:
            _send(child, info.si_signo)
    # The terminal signals the whole group, except that only a session's leader hears a hang-up.
    elif info.si_signo in (signal.SIGHUP, signal.SIGCONT) and os.getsid(0) == os.getpid():
        _send(child, info.si_signo)


def _send(child: int, number: int) -> None:
    with suppress(PermissionError):  # The child may have become another user.
        os.kill(child, number)


def _stop(number: int) -> None:
    """Returns once this process is continued."""
    os.kill(os.getpid(), number)
    signal.pthread_sigmask(signal.SIG_UNBLOCK, [number])
    signal.pthread_sigmask(signal.SIG_BLOCK, [number])
