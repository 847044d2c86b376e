"""A script for the distribution's own Python, which is the one that has bcc, and may be old.

It compiles and attaches the sensor, sends the descriptors through its stdin, and takes LLVM's
memory with it when it exits. Its arguments are the number of CPUs and the names of the maps.
"""

import array
import socket
import sys
from pathlib import Path

TRACEPOINTS = (
    *("sched_process_free", "sched_process_fork", "sched_process_exec"),
    *("sys_enter", "sys_exit"),
)


def main(cpus: str, *maps: str) -> None:
    from bcc import BPF, lib  # type: ignore[import-not-found]

    here = Path(__file__).absolute().parent
    sensor = BPF(text=(here / "bcc.c").read_bytes(), cflags=[f"-I{here}", f"-DCPUS={cpus}", "-w"])
    for name in TRACEPOINTS:
        sensor.attach_raw_tracepoint(name.encode(), b"on_" + name.encode())
    descriptors = array.array("i", [lib.bpf_table_fd(sensor.module, m.encode()) for m in maps])
    descriptors.extend(sensor.raw_tracepoint_fds.values())
    with socket.socket(socket.AF_UNIX, fileno=0) as daemon:
        daemon.sendmsg([b"."], [(socket.SOL_SOCKET, socket.SCM_RIGHTS, descriptors)])


if __name__ == "__main__":
    main(*sys.argv[1:])
