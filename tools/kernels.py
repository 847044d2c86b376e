"""Guest kernels, and the initramfs that each boots with."""

import lzma
import shutil
import subprocess
from dataclasses import dataclass
from pathlib import Path

from tools import apt
from tools.steps import CACHE, ROOT, once, output, run, say

METAPACKAGES = {"6.1": "linux-image-amd64", "6.12": "linux-image-6.12-amd64"}
BOOT_MODULES = ["virtio_pci", "virtio_console", "9pnet_virtio", "9p", "overlay"]
BUSYBOX = CACHE / "busybox"


@dataclass(frozen=True)
class Kernel:
    directory: Path

    @property
    def image(self) -> Path:
        return next(self.directory.glob("boot/vmlinuz-*"))

    @property
    def release(self) -> str:
        return self.image.name.removeprefix("vmlinuz-")

    @property
    def modules(self) -> Path:
        return self.directory / "lib/modules"

    def initramfs(self, scratch: Path, files: dict[str, str]) -> Path:
        """Packs busybox, guest-init.sh, the modules that it needs, and `files`."""
        tree = scratch / "initramfs"
        shutil.copytree(self.directory / "boot-modules", tree / "modules")
        shutil.copy(BUSYBOX / "bin/busybox", tree)
        shutil.copy(ROOT / "tools/guest-init.sh", tree / "init")
        for name, text in files.items():
            (tree / name).write_text(text)
        names = "\n".join(str(path.relative_to(tree)) for path in sorted(tree.rglob("*")))
        archive = scratch / "initramfs.cpio"
        cpio = ["cpio", "--quiet", "-o", "-Hnewc", "-R0:0", f"-O{archive}"]
        subprocess.run(cpio, cwd=tree, input=names + "\n", text=True, check=True)
        return archive


def fetch(version: str) -> Kernel:
    kernel = Kernel(CACHE / f"linux-{version}")
    once(BUSYBOX / "busybox.stamp", (), lambda: apt.unpack("busybox-static", BUSYBOX))
    once(kernel.directory / "kernel.stamp", BOOT_MODULES, lambda: _unpack(version, kernel))
    return kernel


def fetch_headers(version: str) -> None:
    """Puts the kernel's headers where its guest looks for them."""
    kernel = fetch(version)
    once(kernel.directory / "headers.stamp", kernel.directory, lambda: _unpack_headers(kernel))


def _unpack_headers(kernel: Kernel) -> None:
    say(f"Fetching the headers of Linux {kernel.release}")
    common = kernel.release.removesuffix("amd64") + "common"
    for link, name in ("build", kernel.release), ("source", common):
        apt.unpack(f"linux-headers-{name}", kernel.directory / "headers")
        place = kernel.modules / kernel.release / link
        place.unlink(missing_ok=True)
        place.symlink_to(kernel.directory / f"headers/usr/src/linux-headers-{name}")


def _unpack(version: str, kernel: Kernel) -> None:
    say(f"Fetching Linux {version} for the guest")
    shutil.rmtree(kernel.directory, ignore_errors=True)
    apt.unpack(apt.kernel_package(METAPACKAGES[version]), kernel.directory)
    if not kernel.modules.exists():
        (kernel.directory / "lib").symlink_to("usr/lib")
    run("/sbin/depmod", "-b", kernel.directory, kernel.release)

    modprobe = ["/sbin/modprobe", "-C/dev/null", f"-d{kernel.directory}", f"-S{kernel.release}"]
    plan = output(*modprobe, "--show-depends", "-a", *BOOT_MODULES).splitlines()
    paths = (Path(line[7:].strip()) for line in plan if line.startswith("insmod "))
    (kernel.directory / "boot-modules").mkdir()
    # Numbered in the order of loading, and decompressed here, where it is quick.
    for number, path in enumerate(dict.fromkeys(paths)):
        data = lzma.decompress(path.read_bytes()) if path.suffix == ".xz" else path.read_bytes()
        name = f"{number:02}-{path.name.removesuffix('.xz')}"
        (kernel.directory / "boot-modules" / name).write_bytes(data)
