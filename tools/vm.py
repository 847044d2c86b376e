"""Runs a command as root in a throwaway QEMU guest that has no network device."""

import os
import shlex
import shutil
import signal
import socket
import subprocess
import tempfile
import time
from collections.abc import Iterable, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field
from pathlib import Path

from tools import kernels
from tools.build import PYTHON
from tools.steps import CACHE, ROOT, VENV, DevError, lock, output, say

QEMU = ["qemu-system-x86_64", "-nodefaults", "-no-reboot", "-display", "none", "-nic", "none"]
KVM = ["-accel", "kvm", "-cpu", "host"]
# x86-64-v2, which some wheels need. Richer models are slower to emulate.
EMULATION = ["-accel", "tcg", "-cpu", "qemu64,+ssse3,+sse4.1,+sse4.2,+popcnt"]
INSTRUCTION_CLOCK = ["-icount", "shift=0,sleep=off"]
BOOT_SECONDS = 180


@dataclass(frozen=True)
class Guest:
    kernel: str = "6.1"
    lsm: bool = True
    append: str = ""
    cpus: int = 2
    memory: str = "3G"
    count_instructions: bool = False
    """Makes the guest's clock advance by one nanosecond for each instruction."""
    systemd: bool = False
    """Makes systemd process 1. The command runs once sysinit.target is reached, in no service."""
    env: Mapping[str, str] = field(default_factory=dict)

    def __str__(self) -> str:
        return f"Linux {self.kernel}, BPF LSM {'on' if self.lsm else 'off'} {self.append}".strip()

    def run(
        self,
        command: Sequence[str],
        *,
        timeout: float | None = None,
        interactive: bool = False,
        stdout: int = 1,
    ) -> int:
        """Returns the command's exit status. Its output goes to the descriptor `stdout`."""
        kernel = kernels.fetch(self.kernel)
        # Guests at once would slow each other, and so fail each other's deadlines.
        with lock("guest"), tempfile.TemporaryDirectory() as directory, ExitStack() as stack:
            scratch = Path(directory)
            report, console = scratch / "report", CACHE / "console.log"
            report.touch()
            # The guest would compile these again at every boot, many times more slowly.
            output(PYTHON, "-m", "compileall", "-qq", *ROOT.glob("[!.]*/"))
            shared = shares(kernel.modules)
            files = {
                "shares": share_table(shared),
                "command": script(command, self.env, interactive),
            }
            qemu = [
                *QEMU,
                *self._processor(kernel),
                "-m",
                self.memory,
                "-serial",
                f"file:{console}",
            ]
            qemu += ["-kernel", str(kernel.image), "-initrd", str(kernel.initramfs(scratch, files))]
            qemu += ["-append", self._kernel_arguments(interactive)]
            for number, source in enumerate(shared.values()):
                share = f"local,path={str(source).replace(',', ',,')},mount_tag=share{number}"
                qemu += ["-virtfs", f"{share},readonly=on,security_model=none,multidevs=remap"]
            qemu += ["-device", "virtio-serial,max_ports=4", *_port(1, f"file,path={report}")]
            pipes = [] if interactive else [_relay(stack, stdout), _relay(stack, 2)]
            for number, pipe in enumerate(pipes, start=2):
                qemu += _port(number, f"socket,fd={pipe}")
            if interactive:
                qemu += [
                    "-chardev",
                    "stdio,id=tty,signal=off",
                    "-device",
                    "virtconsole,chardev=tty",
                ]

            stdin = None if interactive else subprocess.DEVNULL
            process = stack.enter_context(subprocess.Popen(qemu, stdin=stdin, pass_fds=pipes))
            stack.callback(process.send_signal, signal.SIGTERM)
            try:
                return _wait(process, report, timeout)
            except DevError as error:
                log = console.read_text(errors="replace").splitlines() if console.exists() else []
                raise DevError("\n".join([f"{error} ({self})", *log[-60:]])) from None

    def _processor(self, kernel: kernels.Kernel) -> list[str]:
        if self.count_instructions:
            return [*EMULATION, *INSTRUCTION_CLOCK, "-smp", "1"]
        return [*(KVM if _kvm_works(kernel) else EMULATION), "-smp", str(self.cpus)]

    def _kernel_arguments(self, interactive: bool) -> str:
        # A panic, or an oops, reboots at once, and QEMU exits rather than reboot.
        arguments = "console=ttyS0 quiet panic=-1 oops=panic tsc=reliable no_timer_check"
        arguments += " cryptomgr.notests"
        if not self.lsm:
            arguments += " lsm=landlock,yama"
        if interactive:
            arguments += " interactive=1"
        if self.systemd:
            arguments += " systemd=1"
        return f"{arguments} {self.append}"


def script(command: Sequence[str], more_env: Mapping[str, str], interactive: bool = False) -> str:
    env = {
        "PATH": f"{VENV}/bin:/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin",
        "HOME": "/root",
        "USER": "root",
        "LANG": "C.UTF-8",
        "TERM": os.environ.get("TERM", "dumb") if interactive else "dumb",
        "PYTHONUNBUFFERED": "1",
        "THROWAWAY_GUEST": "1",
        **more_env,
    }
    variables = [f"{name}={value}" for name, value in env.items()]
    columns, rows = shutil.get_terminal_size()
    lines = [f"stty cols {columns} rows {rows}"] if interactive else []
    lines.append(shlex.join(["cd", str(ROOT)]))
    # A shell ignores SIGINT in what it starts in the background.
    lines.append(
        shlex.join(["exec", "/usr/bin/env", "--default-signal", "-i", *variables, *command])
    )
    return "\n".join(lines) + "\n"


def shares(modules: Path) -> dict[Path, Path]:
    """The host's directories by where the guest sees them, outer ones first."""
    # The interpreter's prefix, both as the venv names it and with links resolved.
    home = next(
        Path(line.partition("=")[2].strip())
        for line in (VENV / "pyvenv.cfg").read_text().splitlines()
        if line.startswith("home")
    )
    system = [Path(name) for name in ("/usr", "/etc", "/opt", "/var")]
    own = [home.parent, PYTHON.resolve().parent.parent, ROOT]
    found = {path: path for path in system if path.is_dir()}
    for path in own:
        if path == ROOT or not (path == Path("/") or path.is_relative_to("/usr")):
            found[path] = path
    return dict(sorted({**found, Path("/usr/lib/modules"): modules}.items()))


def share_table(paths: Iterable[Path]) -> str:
    return "".join(f"share{number} {path}\n" for number, path in enumerate(paths))


def _port(number: int, backend: str) -> list[str]:
    device = f"virtserialport,nr={number},chardev=port{number}"
    return ["-chardev", f"{backend},id=port{number}", "-device", device]


def _relay(stack: ExitStack, descriptor: int) -> int:
    """A socket for QEMU whose data is copied to `descriptor`, whatever kind of file that is."""
    ours, theirs = socket.socketpair()
    with ours:
        stack.enter_context(subprocess.Popen(["cat"], stdin=ours.fileno(), stdout=descriptor))
    return stack.enter_context(theirs).fileno()


def _wait(qemu: subprocess.Popen[bytes], report: Path, timeout: float | None) -> int:
    start = time.monotonic()
    while qemu.poll() is None:
        time.sleep(0.05)
        elapsed = time.monotonic() - start
        if elapsed > BOOT_SECONDS and not report.stat().st_size:
            raise DevError(f"the guest did not boot within {BOOT_SECONDS} s")
        if timeout and elapsed > timeout:
            raise DevError(f"the guest did not finish within {timeout:.0f} s")
    match report.read_text().split():
        case ["booted", status]:
            return int(status)
        case ["booted"]:
            raise DevError("the guest stopped before its command finished")
        case _:
            raise DevError("the guest did not boot")


def _kvm_works(kernel: kernels.Kernel) -> bool:
    """Nested KVM can open and still hang a kernel, so try one, once for each boot of the host."""
    if not os.access("/dev/kvm", os.R_OK | os.W_OK):
        return False
    answer = CACHE / "kvm"
    boot = Path("/proc/sys/kernel/random/boot_id").read_text().strip()
    if not (answer.exists() and answer.read_text().startswith(boot)):
        say("Trying KVM")
        # With no disk, a kernel that runs gets as far as looking for its root.
        probe = [*QEMU, *KVM, "-m", "512", "-smp", "2", "-serial", "file:/dev/stdout"]
        probe += ["-kernel", str(kernel.image), "-append", "console=ttyS0 quiet panic=-1"]
        works = "Unable to mount root" in output("timeout", "-sKILL", "8", *probe)
        say("Using KVM" if works else "KVM can't boot a guest here: emulating instead")
        answer.write_text(f"{boot} {'yes' if works else 'no'}")
    return answer.read_text().endswith("yes")
