"""What the log needs beside appends: checkpoints, retention, exports and metrics."""

import asyncio
from collections.abc import Callable

from ebpf_agent.api.backend import Status
from ebpf_agent.audit.recorder import Recorder
from ebpf_agent.audit.settings import Settings
from ebpf_agent.audit.store import Store


class Upkeep:
    def __init__(
        self, settings: Settings, store: Store, recorder: Recorder, status: Callable[[], Status]
    ) -> None:
        pass

    async def run(self) -> None:
        """Until it is cancelled."""
        await asyncio.Event().wait()

    def count_answer(self, decider: str, outcome: str, seconds: float) -> None:
        """`outcome` is allow, deny or error."""

    async def close(self) -> None:
        """After the last append."""
