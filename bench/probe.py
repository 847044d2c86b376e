"""Drives probe.c."""

import json
import os
import resource
import shutil
import subprocess
import time
from pathlib import Path
from typing import NamedTuple, Self

from ebpf_agent import paths
from tools.steps import CACHE

BUILT = CACHE / "probe"
DIRECTORY = Path("/tmp/bench")


class Batch(NamedTuple):
    failures: int
    error: int  # of the last one
    elapsed: int
    reading: int  # of the clock that was asked for, at the end


class Probe:
    def __init__(self, profile: str | None = None, *, depth: int = 1, name: str = "probe") -> None:
        """Starts it: as an agent, if given a profile. Discovery goes by its file's `name`."""
        if not (program := DIRECTORY / name).exists():
            DIRECTORY.mkdir(exist_ok=True)
            shutil.copy(BUILT, program)
        self._process = subprocess.Popen(
            [program, paths.ENROL_SOCKET],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            bufsize=0,
            cwd=DIRECTORY,
        )
        self.pid = self._process.pid
        if profile:
            self.do("enrol", enrolment(profile, profile), count=depth)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.end()

    def end(self) -> float:
        """Returns the nanoseconds of CPU time that it and its children have used."""
        before = resource.getrusage(resource.RUSAGE_CHILDREN)
        with self._process:
            self._process.kill()
        after = resource.getrusage(resource.RUSAGE_CHILDREN)
        return (after.ru_utime + after.ru_stime - before.ru_utime - before.ru_stime) * 1e9

    def start(
        self,
        operation: str,
        pattern: str = "-",
        first: int = 0,
        count: int = 1,
        *,
        clock: int = time.CLOCK_MONOTONIC,
        label: str = "probe",
    ) -> None:
        assert self._process.stdin
        request = f"{label} {operation} {first} {count} {clock} {pattern}\n"
        self._process.stdin.write(request.encode())

    def result(self) -> Batch:
        assert self._process.stdout
        return Batch(*map(int, self._process.stdout.readline().split()))

    def do(self, operation: str, *arguments, **options) -> Batch:
        """A batch of which no operation may fail."""
        self.start(operation, *arguments, **options)
        if (batch := self.result()).failures:
            raise OSError(batch.error, os.strerror(batch.error), operation)
        return batch


def enrolment(id: str, profile: str) -> str:
    return json.dumps({"id": id, "profile": profile, "workspace": f"{DIRECTORY}/workspace"})
