"""A thin layer over libbpf. Calls that fail raise OSError."""

import ctypes
import mmap
import os
from collections.abc import Iterator
from contextlib import ExitStack
from ctypes import byref, c_bool, c_char_p, c_int, c_size_t, c_uint32, c_uint64, c_void_p
from functools import cache, cached_property
from pathlib import Path
from typing import Any, Self

from ebpf_agent.errors import Error

Data = ctypes.Structure | c_int | c_uint32 | c_uint64

_ARRAY = 2
_MMAPABLE = 1 << 10
_FUNCTION = 12
_WARNING = 0

_Printer = ctypes.CFUNCTYPE(c_int, c_int, c_char_p, c_void_p)
_SIGNATURES: dict[str, list[Any]] = {  # the result, then the arguments
    "libbpf_set_print": [c_void_p, _Printer],
    "btf__load_vmlinux_btf": [c_void_p],
    "btf__find_by_name_kind": [c_int, c_void_p, c_char_p, c_uint32],
    "btf__free": [None, c_void_p],
    "bpf_object__open_file": [c_void_p, c_char_p, c_void_p],
    "bpf_object__load": [c_int, c_void_p],
    "bpf_object__close": [None, c_void_p],
    "bpf_object__find_map_by_name": [c_void_p, c_void_p, c_char_p],
    "bpf_object__next_program": [c_void_p, c_void_p, c_void_p],
    "bpf_object__next_map": [c_void_p, c_void_p, c_void_p],
    "bpf_map__name": [c_char_p, c_void_p],
    "bpf_map__fd": [c_int, c_void_p],
    "bpf_map__initial_value": [c_void_p, c_void_p, c_void_p],
    "bpf_map__set_max_entries": [c_int, c_void_p, c_uint32],
    "bpf_map__reuse_fd": [c_int, c_void_p, c_int],
    "bpf_program__name": [c_char_p, c_void_p],
    "bpf_program__fd": [c_int, c_void_p],
    "bpf_program__set_autoload": [c_int, c_void_p, c_bool],
    "bpf_program__expected_attach_type": [c_int, c_void_p],
    "bpf_link_create": [c_int, c_int, c_int, c_int, c_void_p],
    "bpf_map_create": [c_int, c_int, c_char_p, c_uint32, c_uint32, c_uint32, c_void_p],
    "bpf_map_lookup_elem": [c_int, c_int, c_void_p, c_void_p],
    "bpf_map_update_elem": [c_int, c_int, c_void_p, c_void_p, c_uint64],
    "bpf_map_delete_elem": [c_int, c_int, c_void_p],
    "bpf_map_get_next_key": [c_int, c_int, c_void_p, c_void_p],
    "bpf_obj_pin": [c_int, c_int, c_char_p],
    "bpf_obj_get": [c_int, c_char_p],
    "bpf_obj_get_info_by_fd": [c_int, c_int, c_void_p, c_void_p],
    "bpf_iter_create": [c_int, c_int],
    "bpf_prog_test_run_opts": [c_int, c_int, c_void_p],
}


class _MapOptions(ctypes.Structure):
    _fields_ = (("size", c_size_t), ("unused", c_uint32 * 5), ("flags", c_uint32))


class _RunOptions(ctypes.Structure):
    _fields_ = (
        ("size", c_size_t),
        ("unused", c_uint64 * 3),
        ("context", c_void_p),
        ("context_out", c_void_p),
        ("context_size", c_uint32),
    )


class _MapInfo(ctypes.Structure):
    _fields_ = (("unused", c_uint32 * 3), ("value_size", c_uint32), ("max_entries", c_uint32))


class _ProgramInfo(ctypes.Structure):
    _fields_ = (("unused", c_uint64 * 26), ("recursion_misses", c_uint64))


class LoadError(Error):
    """The kernel would not take the programs. `log` has all that libbpf said."""

    def __init__(self, cause: OSError, log: str) -> None:
        lines = [line for line in log.splitlines() if not line.startswith(("processed", "--"))]
        super().__init__(f"{cause.strerror}: {' / '.join(lines[-5:])}")
        self.log = log


_warnings: list[bytes] = []


def _keep_warning(level: int, template: bytes, arguments: int) -> int:
    if level == _WARNING:
        libc, text = ctypes.CDLL(None), c_char_p()
        libc.vasprintf(byref(text), template, c_void_p(arguments))
        _warnings.append(text.value or b"")
        libc.free(text)
    return 0


_printer = _Printer(_keep_warning)  # must outlive every call


@cache
def library() -> ctypes.CDLL:
    try:
        lib = ctypes.CDLL("libbpf.so.1", use_errno=True)
    except OSError as error:
        raise Error(
            "libbpf 1.x is not installed. Install the package libbpf1 (Debian, Ubuntu) or libbpf."
        ) from error
    for name, (result, *arguments) in _SIGNATURES.items():
        function = getattr(lib, name)
        function.restype, function.argtypes = result, arguments
    lib.libbpf_set_print(_printer)
    return lib


def _call(name: str, *arguments: object) -> int:
    result: int | None = getattr(library(), name)(*arguments)
    if result is None or result < 0:
        code = -result if result else ctypes.get_errno()
        raise OSError(code, os.strerror(code))
    return result


def _info[Struct: ctypes.Structure](fd: int, kind: type[Struct]) -> Struct:
    info = kind()
    _call("bpf_obj_get_info_by_fd", fd, byref(info), byref(c_uint32(ctypes.sizeof(info))))
    return info


def kernel_functions(names: set[str]) -> set[str]:
    """Those of the names that the running kernel has a function for."""
    btf = _call("btf__load_vmlinux_btf")
    found = {n for n in names if library().btf__find_by_name_kind(btf, n.encode(), _FUNCTION) > 0}
    library().btf__free(btf)
    return found


class Handle:
    """A descriptor of a kernel object, which it owns."""

    def __init__(self, fd: int) -> None:
        self.fd = fd

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        os.close(self.fd)

    @classmethod
    def pinned(cls, path: Path) -> Self:
        return cls(_call("bpf_obj_get", bytes(path)))

    def pin(self, path: Path) -> None:
        _call("bpf_obj_pin", self.fd, bytes(path))


class Map(Handle):
    @classmethod
    def cell(cls, size: int) -> Self:
        """A new array of one value, which can be mapped."""
        options = _MapOptions(size=ctypes.sizeof(_MapOptions), flags=_MMAPABLE)
        return cls(_call("bpf_map_create", _ARRAY, b"ebpf_agent", 4, size, 1, byref(options)))

    def memory(self, size: int | None = None) -> mmap.mmap:
        """An array's values in place: by default, only the first."""
        return mmap.mmap(self.fd, size or self._value_size)

    @cached_property
    def _value_size(self) -> int:
        return int(_info(self.fd, _MapInfo).value_size)

    def get[Struct: ctypes.Structure](self, key: Data, kind: type[Struct]) -> Struct | None:
        """`kind` may be only the start of the value."""
        value = ctypes.create_string_buffer(self._value_size)
        try:
            _call("bpf_map_lookup_elem", self.fd, byref(key), value)
        except FileNotFoundError:
            return None
        return kind.from_buffer(value)

    def set(self, key: Data, value: Data) -> None:
        _call("bpf_map_update_elem", self.fd, byref(key), byref(value), 0)

    def discard(self, key: Data) -> None:
        library().bpf_map_delete_elem(self.fd, byref(key))

    def keys[Struct: ctypes.Structure](self, kind: type[Struct]) -> Iterator[Struct]:
        previous = None
        while library().bpf_map_get_next_key(self.fd, previous, byref(key := kind())) == 0:
            yield key
            previous = byref(key)


class Link(Handle):
    """Keeps a program attached for as long as it is open or pinned."""

    def iterate(self) -> bytes:
        """What an iterator program writes in one pass."""
        with os.fdopen(_call("bpf_iter_create", self.fd), "rb", buffering=0) as output:
            return output.readall()


class Program:
    def __init__(self, pointer: int) -> None:
        self._pointer = pointer
        self.name: str = library().bpf_program__name(pointer).decode()

    def leave_out(self) -> None:
        _call("bpf_program__set_autoload", self._pointer, False)

    def outlive_object(self) -> Handle:
        """Takes what the other methods need from the loaded object."""
        self._hook = _call("bpf_program__expected_attach_type", self._pointer)
        self._fd = os.dup(_call("bpf_program__fd", self._pointer))
        del self._pointer
        return Handle(self._fd)

    def attach(self, cgroup: int | None = None) -> Link:
        return Link(_call("bpf_link_create", self._fd, cgroup or 0, self._hook, None))

    def run(self, context: ctypes.Structure | ctypes.c_uint32) -> None:
        options = _RunOptions(
            size=ctypes.sizeof(_RunOptions),
            context=ctypes.addressof(context),
            context_size=ctypes.sizeof(context),
        )
        _call("bpf_prog_test_run_opts", self._fd, byref(options))

    def misses(self) -> int:
        """How often the kernel skipped it because it was already running on that CPU."""
        return int(_info(self._fd, _ProgramInfo).recursion_misses)


class Object:
    """One of the package's compiled objects. Adjust it, load it, then attach its programs."""

    def __init__(self, name: str) -> None:
        path = Path(__file__).with_name(f"{name}.bpf.o")
        self._pointer: int | None = _call("bpf_object__open_file", bytes(path), None)
        self.programs = {each.name: each for each in map(Program, self._each("program"))}
        self._maps: dict[str, int] = {}
        self._descriptors = ExitStack()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._descriptors.close()
        self._close()

    def _close(self) -> None:
        library().bpf_object__close(self._pointer)
        self._pointer = None

    def _each(self, kind: str) -> Iterator[int]:
        pointer = None
        while pointer := getattr(library(), f"bpf_object__next_{kind}")(self._pointer, pointer):
            yield pointer

    def _find(self, name: str) -> int:
        return _call("bpf_object__find_map_by_name", self._pointer, name.encode())

    def leave_out(self, name: str) -> None:
        self.programs.pop(name).leave_out()

    def set_constants(self, section: str, value: ctypes.Structure) -> None:
        data = _call("bpf_map__initial_value", self._find(section), byref(c_size_t()))
        ctypes.memmove(data, byref(value), ctypes.sizeof(value))

    def resize(self, name: str, entries: int) -> None:
        _call("bpf_map__set_max_entries", self._find(name), entries)

    def reuse(self, name: str, existing: Map) -> None:
        _call("bpf_map__reuse_fd", self._find(name), existing.fd)

    def load(self) -> None:
        """Keeps only descriptors, since libbpf would hold on to megabytes of instructions."""
        _warnings.clear()
        try:
            _call("bpf_object__load", self._pointer)
        except OSError as error:
            raise LoadError(error, b"".join(_warnings).decode(errors="replace")) from error
        for program in self.programs.values():
            self._descriptors.enter_context(program.outlive_object())
        for pointer in self._each("map"):
            own = self._descriptors.enter_context(Handle(os.dup(_call("bpf_map__fd", pointer))))
            self._maps[library().bpf_map__name(pointer).decode()] = own.fd
        self._close()

    def map(self, name: str) -> Map:
        return Map(os.dup(self._maps[name]))

    def capacity(self, name: str) -> int:
        return int(_info(self._maps[name], _MapInfo).max_entries)
