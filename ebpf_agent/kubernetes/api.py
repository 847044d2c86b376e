"""The little of the Kubernetes API that a node's daemon needs: to follow a list, and to create."""

import asyncio
import logging
import os
import random
import socket
import ssl
from collections.abc import AsyncIterator, Callable, Mapping
from contextlib import asynccontextmanager
from http import HTTPStatus
from pathlib import Path
from typing import Any

import aiohttp
import msgspec
from aiohttp.http import HttpProcessingError
from yarl import URL

from ebpf_agent.errors import Error

_WATCH_SECONDS = 300  # after which the server ends a watch; silence for longer means a dead link
_PATIENCE = 30
_LONGEST_PAUSE = 15
_MAX_OBJECT = 16 << 20  # bytes; etcd takes 1.5 MiB, which JSON's escapes may make six times that

log = logging.getLogger(__name__)


class Metadata(msgspec.Struct, frozen=True, rename="camel"):
    uid: str = ""
    name: str = ""
    namespace: str = ""
    labels: dict[str, str] = {}
    resource_version: str = ""
    deletion_timestamp: str | None = None


class Object(msgspec.Struct, frozen=True, rename="camel"):
    metadata: Metadata = Metadata()


class _List(msgspec.Struct):
    metadata: Metadata
    items: list[msgspec.Raw]


class _Change(msgspec.Struct):
    type: str
    object: msgspec.Raw


class _Status(msgspec.Struct):
    code: int = 0
    message: str = ""


class ApiError(Error):
    def __init__(self, message: str, status: int = 0) -> None:
        super().__init__(message)
        self.status = status

    @property
    def may_pass(self) -> bool:
        return self.status not in range(400, 500) or self.status in (401, 429)


class Api:
    def __init__(self, session: aiohttp.ClientSession, credentials: Path) -> None:
        self._session, self._credentials = session, credentials

    async def create(self, path: str, body: Mapping[str, object]) -> None:
        async with self._request("POST", path, json=body):
            pass

    async def follow[R: Object](
        self,
        path: str,
        selector: str,
        kind: type[R],
        changed: Callable[[Mapping[str, R], set[str]], None],
    ) -> None:
        """Tells `changed` of the objects by UID, and of which are news, until it is cancelled."""
        pause, complaint = 0.5, ""
        while True:
            try:
                # Never from an older cache, which could lack a pod that the kubelet has started.
                async with self._request("GET", path, params={"fieldSelector": selector}) as answer:
                    listed = msgspec.json.decode(await answer.read(), type=_List)
                    items = [msgspec.json.decode(each, type=kind) for each in listed.items]
                objects = {each.metadata.uid: each for each in items}
                changed(objects, set(objects))
                if complaint:
                    log.info("following %s again", path)
                version = listed.metadata.resource_version
                while True:
                    async for step, each in self._watch(path, selector, kind, version):
                        version, uid = each.metadata.resource_version, each.metadata.uid
                        if step == "DELETED":
                            objects.pop(uid, None)
                        elif step != "BOOKMARK":
                            objects[uid] = each
                        changed(objects, {uid} - {""})
                        pause, complaint = 0.5, ""
                    await asyncio.sleep(0.1)
            except ApiError as error:
                if error.status != HTTPStatus.GONE and str(error) != complaint:
                    log.warning("can't follow %s, and will keep trying: %s", path, error)
                    complaint = str(error)
            await asyncio.sleep(pause * random.uniform(0.5, 1))  # so that nodes don't come at once
            pause = min(2 * pause, _LONGEST_PAUSE)

    async def _watch[R: Object](
        self, path: str, selector: str, kind: type[R], version: str
    ) -> AsyncIterator[tuple[str, R]]:
        query = {
            "fieldSelector": selector,
            "watch": "true",
            "resourceVersion": version,
            "allowWatchBookmarks": "true",
            "timeoutSeconds": _WATCH_SECONDS,
        }
        async with self._request("GET", path, _WATCH_SECONDS + _PATIENCE, params=query) as answer:
            async for line in answer.content:
                change = msgspec.json.decode(line, type=_Change)
                if change.type == "ERROR":
                    status = msgspec.json.decode(change.object, type=_Status)
                    raise ApiError(status.message, status.code)
                yield change.type, msgspec.json.decode(change.object, type=kind)

    @asynccontextmanager
    async def _request(
        self, method: str, path: str, patience: float = _PATIENCE, **options: Any
    ) -> AsyncIterator[aiohttp.ClientResponse]:
        try:
            token = (self._credentials / "token").read_text().strip()  # the kubelet renews it
            async with self._session.request(
                method,
                path,
                headers={"Authorization": f"Bearer {token}"},
                timeout=aiohttp.ClientTimeout(total=patience, connect=_PATIENCE / 3),
                allow_redirects=False,
                **options,
            ) as answer:
                if answer.status >= HTTPStatus.MULTIPLE_CHOICES:
                    raise ApiError(_cause(await answer.read()) or f"{answer.reason}", answer.status)
                yield answer
        except (aiohttp.ClientError, OSError, msgspec.DecodeError, HttpProcessingError) as error:
            raise ApiError(str(error) or type(error).__name__) from error


@asynccontextmanager
async def connect(credentials: Path) -> AsyncIterator[Api]:
    """To the server that the kubelet names in a pod's environment."""
    host, port = os.environ["KUBERNETES_SERVICE_HOST"], os.environ["KUBERNETES_SERVICE_PORT"]
    trust = ssl.create_default_context(cafile=credentials / "ca.crt")
    trust.verify_flags &= ~ssl.VERIFY_X509_STRICT  # older clusters' authorities fail it
    async with aiohttp.ClientSession(
        URL.build(scheme="https", host=host, port=int(port)),
        connector=aiohttp.TCPConnector(ssl=trust, socket_factory=_probing_socket),
        read_bufsize=_MAX_OBJECT,
    ) as session:
        yield Api(session, credentials)


def _probing_socket(address: tuple[Any, ...]) -> socket.socket:
    """A watch is mostly silent, so only probes show that its server has vanished."""
    probing = socket.socket(*address[:3])
    probing.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
    for option in socket.TCP_KEEPIDLE, socket.TCP_KEEPINTVL, socket.TCP_KEEPCNT:
        probing.setsockopt(socket.IPPROTO_TCP, option, 5)
    return probing


def _cause(body: bytes) -> str:
    try:
        return msgspec.json.decode(body, type=_Status).message
    except msgspec.DecodeError:
        return ""
