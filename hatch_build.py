"""Build step: compiles the BPF programs and generates the gRPC code into the package."""

import shutil
import subprocess
import sys
from pathlib import Path
from typing import Any

from hatchling.builders.hooks.plugin.interface import BuildHookInterface

# Object name: source file and flags.
OBJECTS = {
    "lsm": ["sensor.bpf.c"],
    "fmod_ret": ["sensor.bpf.c", "-DFMOD_RET"],
    "survey": ["survey.bpf.c"],
}
# What the bcc sensor compiles on the node.
SOURCES = ["abi.h", "bcc.h", "bcc.c"]
CLANG = [
    "ziglang",
    "clang",
    "-target",
    "bpfel",
    "-mcpu=v3",
    "-O2",
    "-g",
    "-fno-eliminate-unused-debug-types",
    "-Wall",
    "-Werror",
]


class Compile(BuildHookInterface):
    def initialize(self, version: str, build_data: dict[str, Any]) -> None:
        if self.target_name != "wheel":
            return
        root = Path(self.root)
        for name, source in OBJECTS.items():
            output = root / "ebpf_agent" / "kernel" / f"{name}.bpf.o"
            run(root / "bpf", *CLANG, "-fdebug-compilation-dir=.", "-c", *source, "-o", output)
        for name in SOURCES:
            shutil.copy(root / "bpf" / name, root / "ebpf_agent" / "kernel" / "bcc")
        outputs = [
            f"--{kind}_out={root}" for kind in ("python", "grpc_python", "mypy", "mypy_grpc")
        ]
        protos = [path.relative_to(root / "proto") for path in root.glob("proto/**/*.proto")]
        run(root / "proto", "grpc_tools.protoc", "-I.", *outputs, *protos)


def run(directory: Path, module: str, *arguments: str | Path) -> None:
    subprocess.run([sys.executable, "-m", module, *arguments], cwd=directory, check=True)
