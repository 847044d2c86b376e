"""What one system call costs."""

from dataclasses import dataclass
from itertools import count
from statistics import median

from bench.daemon import FILES, Daemon, Watcher
from bench.probe import DIRECTORY, Probe

ROUNDS = 5
DEEP = "/".join(["a-directory-with-a-name-that-is-very-long-indeed"] * 19) + "/and-a-last"
FILE = "module%08d"  # 58 bytes, with FILES


@dataclass(frozen=True)
class Row:
    description: str
    operation: str
    count: int
    name: str = FILE
    target: int | None = None
    tetragon: int | None = None
    bystander: str | None = None  # the program's name, if the process is no agent
    profile: str = "allow"
    recorded: bool = False
    after_renaming: str | None = None  # a file, or a directory with its closing slash

    @property
    def needs_files(self) -> bool:
        return self.operation in ("open", "rename")


_SEEN = FILE % 0
_PACKAGE = "package-%08d/__pycache__/__init__.cpython-311.pyc"  # what discovery dismisses last
_MODULE = "node_modules/package-%08d/dist/index.js"

ROWS = {
    "reopen": Row("open and close, a file seen before", "open", 8000, _SEEN, 800, 12_300),
    "open": Row("the same, a new file", "open", 400, FILE, 5000, 12_300),
    "scatter": Row("the same, in a new directory", "open", 200, "dir-%08d/f", 5000, 12_300),
    "moved": Row("the same, just after a file's rename", "open", 1, after_renaming="f-%d"),
    "cold": Row("the same, just after a directory's", "open", 1, after_renaming="d-%d/"),
    "create": Row("create and close, recorded", "create", 600, recorded=True),
    "rename": Row("rename, recorded", "rename", 200, recorded=True),
    "connect": Row("socket, connect and close, UDP", "connect", 8000, "-", 1200, 5000),
    "watched": Row(
        "the same, under host and mark rules", "connect", 8000, "-", 1200, 5000, profile="strict"
    ),
    "tcp": Row("socket, connect and close, TCP", "tcp", 2000),
    "stream": Row("the same, under host and mark rules", "tcp", 2000, profile="strict"),
    "send": Row("sendto, UDP", "send", 1000),
    "spawn": Row(
        "fork, exec and exit, recorded", "spawn", 300, "-", 200_000, 490_000, recorded=True
    ),
    "outsider": Row("no agent: open and close", "open", 8000, _SEEN, 400, bystander="probe"),
    "python": Row("the same, Python, a package", "open", 200, _PACKAGE, 3000, bystander="python"),
    "node": Row("the same, Node, a package", "open", 200, _MODULE, 3000, bystander="node"),
    "packet": Row("no agent: sendto, UDP", "send", 1000, bystander="probe"),
    "bystander": Row("no agent: fork, exec and exit", "spawn", 100, "-", 30_000, bystander="probe"),
}

_numbers = count(0, 2000)  # no two batches share a file


def rename_one(name: str) -> None:
    old = DIRECTORY / name
    (old.mkdir if name.endswith("/") else old.touch)()
    old.rename(f"{old}~")


def cost(
    name: str,
    probe: Probe,
    watcher: Watcher | None = None,
    *,
    deep: bool = False,
    rounds: int = ROUNDS,
) -> float:
    """Of one operation, with all that it makes the watcher do, then or afterwards."""
    row, totals = ROWS[name], []
    pattern = f"{FILES}/{DEEP}/{row.name}" if deep else f"{FILES}/{row.name}"
    with Probe() as helper:
        for _ in range(rounds):
            first = next(_numbers)
            helper.do("prepare", pattern, first, row.count if row.needs_files else 1)
            if row.after_renaming:
                rename_one(row.after_renaming % first)
            batch = row.operation, pattern, first + (row.operation == "create"), row.count
            if watcher:
                watcher.settle()
                done = probe.do(*batch, clock=watcher.clock)
                follows = row.recorded or not isinstance(watcher, Daemon)
                left = watcher.settle(lingering=True) - done.reading if follows else 0
                totals.append(done.elapsed + left)
            else:
                totals.append(probe.do(*batch, label=f"@{name}").elapsed)
    return median(totals) / row.count


def governed(
    name: str, daemon: Daemon | None, profile: str = "", depth: int = 1, **options: int
) -> float:
    """With no `daemon`, it leaves out what that does after a batch."""
    row = ROWS[name]
    who = {"name": row.bystander} if row.bystander else {"profile": profile or row.profile}
    with Probe(depth=depth, **who) as probe:
        return cost(name, probe, daemon, **options)


def bare(name: str, *, deep: bool = False, landlock: bool = False) -> float:
    with Probe() as probe:
        if landlock:
            probe.do("landlock", "/usr:/etc:/dev:/tmp")
        return cost(name, probe, deep=deep)
