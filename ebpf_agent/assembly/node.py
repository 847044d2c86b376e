"""Keeps this node registered with a gateway, under a key of its own."""

import asyncio
import logging
import re
import time
from collections import deque
from contextlib import suppress
from importlib.metadata import version
from pathlib import Path

import grpc
from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey

from ebpf_agent.assembly import files, methods
from ebpf_agent.assembly.identity import did_of, recordable
from ebpf_agent.assembly.methods import FAULTS
from ebpf_agent.assembly.route import Route
from ebpf_agent.assembly.session import PATIENCE, Session
from ebpf_agent.audit.redact import REDACTED
from ebpf_agent.errors import Error
from ebpf_agent.policy.decider_schema import Decider
from ebpf_agent.proto import assembly_pb2 as pb

_LEAST_PAUSE, _MOST_PAUSE = 0.1, 10.0  # seconds between registrations
_FAREWELL = 2  # seconds that Deregister may take
_KEY_SIZE = 32

log = logging.getLogger(__name__)


class Node:
    def __init__(self, config: Decider, route: Route, name: str, key_file: Path) -> None:
        self._config, self._route, self._name, self._key_file = config, route, name, key_file
        self._channel = route.channel()
        self._session: Session | None = None
        self._registered = asyncio.Event()
        self._refusal = ""
        self._tokens: deque[str] = deque(maxlen=2)  # the newest

    async def session(self) -> Session:
        """Waits until there is one."""
        while not self._session or self._session.ended.is_set():
            await self._registered.wait()
        return self._session

    def obstacle(self) -> str | None:
        """Why no call can be made just now."""
        if self._channel.get_state() is not grpc.ChannelConnectivity.READY:
            cause = f": {self._refusal}" if self._refusal else ""
            return f"{self._config.address} can't be reached{cause}"
        if self._refusal:
            return f"this node could not register: {self._refusal}"
        return None

    def describe(self, fault: Exception) -> str:
        if isinstance(fault, grpc.aio.AioRpcError):
            cause = f"{self._config.address} failed with {fault.code().name}: {fault.details()}"
            return self.without_tokens(cause)
        if isinstance(fault, Error):
            return str(fault)
        return f"{self._config.address} sent a malformed reply"

    def without_tokens(self, text: str, another: str = "") -> str:
        """A server may quote what it was sent."""
        for token in filter(None, [*self._tokens, another]):
            text = text.replace(token, REDACTED)
        return recordable(self._route.token.hide(text))

    async def run(self) -> None:
        pause = _LEAST_PAUSE
        async with self._channel:
            while True:
                began = time.monotonic()
                try:
                    session = await self._register()
                except (*FAULTS, Error) as fault:
                    self._note_refusal(fault)
                else:
                    await self._attend(session)
                lasted = time.monotonic() - began >= _MOST_PAUSE
                pause = _LEAST_PAUSE if lasted else min(2 * pause, _MOST_PAUSE)
                await asyncio.sleep(pause)

    def _note_refusal(self, fault: Exception) -> None:
        if self._refusal and methods.code_of(fault) is grpc.StatusCode.DEADLINE_EXCEEDED:
            return
        if (refusal := self.describe(fault)) != self._refusal:
            log.warning("can't register with Agent Assembly yet: %s", refusal)
        self._refusal = refusal

    async def _attend(self, session: Session) -> None:
        log.info("registered with %s as %s", self._config.address, session.id.agent_id)
        self._refusal = ""
        self._tokens.append(session.token)
        try:
            async with asyncio.TaskGroup() as group:
                group.create_task(session.run())
                # Approvals that are resolved before the first subscription are never replayed.
                with suppress(TimeoutError):
                    async with asyncio.timeout(self._config.timeout / 2):
                        await session.subscribed.wait()
                self._session = session
                self._registered.set()
                self._registered.clear()
        finally:
            # This frees the key for the next registration.
            with suppress(*FAULTS, Error):
                await session.call(methods.DEREGISTER, session.credential, timeout=_FAREWELL)

    async def _register(self) -> Session:
        seed = files.load(self._key_file)
        if len(seed) == _KEY_SIZE:
            try:
                return await self._register_with(Ed25519PrivateKey.from_private_bytes(seed))
            except grpc.aio.AioRpcError as fault:
                if fault.code() is not grpc.StatusCode.ALREADY_EXISTS:
                    raise
        # Only its token frees a DID, and a crash on either side loses that. So take a new one.
        key = Ed25519PrivateKey.generate()
        files.save(self._key_file, key.private_bytes_raw())
        return await self._register_with(key)

    async def _register_with(self, key: Ed25519PrivateKey) -> Session:
        public = key.public_key().public_bytes_raw()
        org, team = self._config.org or "", self._config.team or ""
        id = pb.AgentId(org_id=org, team_id=team, agent_id=did_of(public))
        options = {"timeout": PATIENCE, "metadata": self._route.metadata()}
        claim = pb.ChallengeRequest(agent_id=id, public_key=public.hex())
        # A call that waits for the connection never says what went wrong, so the first does not.
        challenge = await methods.CHALLENGE.call(
            self._channel, claim, wait_for_ready=bool(self._refusal), **options
        )
        request = pb.RegisterRequest(
            agent_id=id,
            name=f"ebpf-agent@{self._name}",
            framework="ebpf-agent",
            version=version("ebpf-agent"),
            public_key=public.hex(),
            possession_proof=key.sign(challenge.nonce),
            registration_nonce=challenge.nonce,
        )
        grant = await methods.REGISTER.call(self._channel, request, **options)
        if not is_token(grant.credential_token):
            raise Error(f"{self._config.address} gave no usable token")
        return Session(self._route, self._channel, id, grant)


def is_token(text: str) -> bool:
    """Whether a header can carry it."""
    return bool(re.fullmatch(r"[!-~]{1,4096}", text))
