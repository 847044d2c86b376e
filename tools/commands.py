"""The command line of `./dev`."""

import argparse
import signal
import sys

from tools import checks
from tools.benchmark import benchmark, stress
from tools.build import build
from tools.here import Here, check_throwaway
from tools.kernels import METAPACKAGES
from tools.steps import DevError
from tools.vm import Guest


def main() -> int:
    parser = _parser()
    options, extra = parser.parse_known_args()
    if extra and options.name not in ("test", "bench", "stress"):
        parser.error(f"unrecognized arguments: {' '.join(extra)}")
    # Unwinding is what stops the guest.
    for number in (signal.SIGTERM, signal.SIGHUP):
        signal.signal(number, signal.default_int_handler)
    try:
        if getattr(options, "here", False):
            check_throwaway()
        build()
        return _run(options, extra)
    except DevError as error:
        print(f"dev: {error}", file=sys.stderr)
        return 125
    except KeyboardInterrupt:
        return 130


def _run(options: argparse.Namespace, extra: list[str]) -> int:
    match options.name:
        case "vm":
            guest = Guest(
                options.kernel,
                options.lsm,
                options.append,
                options.cpus,
                options.memory,
                systemd=options.systemd,
            )
            command = options.command or ["bash"]
            return guest.run(command, timeout=options.timeout, interactive=sys.stdin.isatty())
        case "test":
            return checks.test(extra, everything=options.all, here=options.here)
        case "demo":
            return checks.demo(Here() if options.here else Guest(options.kernel, options.lsm))
        case "bench":
            return benchmark(Guest(options.kernel, options.lsm), extra)
        case "stress":
            return stress(Guest(options.kernel, options.lsm), extra)
        case _:
            return 0


def _parser() -> argparse.ArgumentParser:
    guest = argparse.ArgumentParser(add_help=False)
    guest.add_argument("--kernel", choices=METAPACKAGES, default="6.1")
    guest.add_argument("--no-lsm", dest="lsm", action="store_false", help="turn the BPF LSM off")
    here = argparse.ArgumentParser(add_help=False)
    here.add_argument("--here", action="store_true", help="use a throwaway VM's own kernel")

    parser = argparse.ArgumentParser(prog="./dev", description="Each does its own set-up.")
    commands = parser.add_subparsers(dest="name", required=True, metavar="COMMAND")
    commands.add_parser("build", help="only set up, and compile what has changed")
    commands.add_parser("demo", parents=[guest, here], help="govern a real agent in a guest")
    commands.add_parser("bench", parents=[guest], help="measure what the daemon costs")
    commands.add_parser("stress", parents=[guest], help="check the daemon under heavy load")

    test = commands.add_parser(
        "test",
        parents=[here],
        help="run the linters, the unit tests and the kernel tests",
        epilog="Other arguments go to pytest. With a path, only the tests there run.",
        allow_abbrev=False,
    )
    test.add_argument("--all", action="store_true", help="add slow tests, more guests and the demo")

    vm = commands.add_parser("vm", parents=[guest], help="run a command as root in a guest")
    vm.add_argument("--append", default="", metavar="KERNEL_ARGS")
    vm.add_argument("--cpus", type=int, default=2, metavar="N")
    vm.add_argument("--memory", default=Guest.memory, metavar="SIZE", help="default: %(default)s")
    vm.add_argument("--systemd", action="store_true", help="make systemd process 1")
    vm.add_argument("--timeout", type=float, metavar="SECONDS")
    vm.add_argument("command", nargs="*", metavar="CMD", help="put -- before it; default: bash")
    return parser
