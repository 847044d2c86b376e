"""A Unix socket that everybody may use, and that knows each caller."""

import asyncio
import logging
import os
import socket
from collections import Counter
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator
from contextlib import asynccontextmanager, contextmanager, suppress
from pathlib import Path

from ebpf_agent.api import peers
from ebpf_agent.api.backend import Caller
from ebpf_agent.api.dial import UnavailableError, dial
from ebpf_agent.errors import Error

# What a handler may leave to be done on a connection that lasts as long as an agent does. These
# are counted apart, so that running agents don't use up the connections that start new ones.
Stay = Callable[[], Awaitable[None]]
Handler = Callable[[socket.socket, Caller], Awaitable[Stay | None]]

CONNECTIONS_PER_USER = 64
CONNECTIONS_FOR_ROOT = 512
STAYS_PER_USER = 1024

log = logging.getLogger(__name__)


@asynccontextmanager
async def listen(path: Path, handler: Handler) -> AsyncIterator[None]:
    """Runs the handler for each connection, and closes the connection after it."""
    with socket.socket(socket.AF_UNIX) as listener:
        _bind(listener, path)
        accepting = asyncio.create_task(_Acceptor(handler).run(listener))
        try:
            yield
        finally:
            path.unlink(missing_ok=True)
            accepting.cancel()
            await asyncio.wait([accepting])


def _bind(listener: socket.socket, path: Path) -> None:
    with suppress(UnavailableError), dial(path, timeout=1):
        raise Error(f"another daemon is listening on {path}; stop it first")
    try:
        if not path.parent.exists():
            path.parent.mkdir(parents=True)
            path.parent.chmod(0o755)  # whatever the umask
        path.unlink(missing_ok=True)
        listener.bind(str(path))
        path.chmod(0o666)
    except OSError as error:
        raise Error(f"can't listen on {path}: {error.strerror or error}") from None
    listener.listen(socket.SOMAXCONN)
    listener.setblocking(False)


class _Acceptor:
    def __init__(self, handler: Handler) -> None:
        self._handler = handler
        self._open = Counter[int]()  # connections, by uid
        self._staying = Counter[int]()

    async def run(self, listener: socket.socket) -> None:
        async with asyncio.TaskGroup() as tasks:
            while True:
                try:
                    connection, _ = await asyncio.get_running_loop().sock_accept(listener)
                except OSError as error:
                    log.warning("can't accept a connection: %s", error)
                    await asyncio.sleep(1)  # Descriptors or memory ran out, and may come back.
                    continue
                tasks.create_task(self._serve(connection))
                # sock_accept doesn't yield while there is a backlog, and a flood makes one.
                await asyncio.sleep(0)

    async def _serve(self, connection: socket.socket) -> None:
        # Peers that vanish or stall are routine, and logging them would let anyone fill the log.
        with connection, suppress(OSError):
            caller = peers.identify(connection)
            limit = CONNECTIONS_PER_USER if caller.uid else CONNECTIONS_FOR_ROOT
            try:
                with _counted(self._open, caller.uid) as held:
                    stay = await self._handler(connection, caller) if held <= limit else None
                with _counted(self._staying, caller.uid) as held:
                    if stay and held <= STAYS_PER_USER:
                        await stay()
            except OSError:
                raise
            except Exception:
                log.exception("serving process %d failed", caller.pid)
            finally:
                os.close(caller.pidfd)


@contextmanager
def _counted(counter: Counter[int], uid: int) -> Iterator[int]:
    counter[uid] += 1
    try:
        yield counter[uid]
    finally:
        counter -= Counter([uid])
