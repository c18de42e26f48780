"""Builds and caches the shims: the C++ that has to be compiled against the installed torch."""

from __future__ import annotations

import ctypes
import fcntl
import hashlib
import os
import platform
import shlex
import shutil
import subprocess
import sys
import warnings
from collections.abc import Callable
from pathlib import Path

import attrs
import torch

from memory import _torch_private
from memory._errors import BackendError
from memory._forks import RLock
from memory._shims import trusted_files
from memory._shims.toolkits import tracker_flags

_HERE = Path(__file__).parent
PREBUILT = _HERE / "built"  # `make dist` fills it
_AHEAD = "or run `device-memory build-shim` when the image is built"
_builders: dict[int, RLock] = {}  # keeps threads apart. By pid, so that a fork has a new one.


@attrs.frozen
class Shim:
    name: str
    purpose: str  # what needs it
    headers: tuple[str, ...]  # of ours
    flags: Callable[[], list[str]] = list

    @property
    def source(self) -> Path:
        return _HERE / f"{self.name}_shim.cpp"


ALLOCATOR = Shim("torch", "install(torch=True)", ("hook_api.hpp",))
TENSORS = Shim(
    "tensor",
    "the native tensor path",
    ("tensor_api.hpp", "memory_hold.hpp"),
    lambda: ["-ltorch_python"],
)
TRACKER = Shim("tracker", "install(devices=True)", ("hook_api.hpp",), tracker_flags)


def library_path(shim: Shim = ALLOCATOR) -> Path:
    """Named for all that the binary depends on, so torch builds can share a cache."""
    build = (torch.__version__, torch.version.git_version, _torch_private.uses_cxx11_abi())
    digest = hashlib.sha256(repr((build, sys.platform, platform.machine())).encode())
    for source in (shim.source, *(_HERE / each for each in shim.headers)):
        digest.update(source.read_bytes())
    home_cache = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")
    folder = os.environ.get("DEVICE_MEMORY_CACHE_DIR", "").strip() or Path(
        home_cache, "device-memory"
    )
    return Path(folder, f"{shim.name}-shim-{digest.hexdigest()[:20]}.so").absolute()


def build(shim: Shim = ALLOCATOR) -> Path:
    """The shim's path. It is compiled unless the wheel or the cache has it whole."""
    path = library_path(shim)
    if _intact(PREBUILT / path.name):
        return PREBUILT / path.name
    for folder in trusted_files.folders_to_search(path.parent):
        if _is_usable(folder / path.name):
            return folder / path.name
    try:
        own = trusted_files.folder_to_write(path.parent) / path.name
        # The file's lock is this process's, so a fork does not inherit it, and a kill ends it.
        with _builders.setdefault(os.getpid(), RLock()), own.with_suffix(".lock").open("a") as file:
            fcntl.lockf(file, fcntl.LOCK_EX)
            if not _is_usable(own):
                _compile(shim, own)
    except OSError as error:
        raise BackendError(
            f"the {shim.name} shim cannot be cached in {path.parent} ({error}); set "
            f"DEVICE_MEMORY_CACHE_DIR to a writable folder, {_AHEAD}"
        ) from error
    return own


def load(shim: Shim = ALLOCATOR) -> ctypes.CDLL:
    path = build(shim)
    # The tracker takes torch's lock, whose holder may want the interpreter's.
    library = ctypes.CDLL if shim is TRACKER else ctypes.PyDLL
    try:
        if path.parent == PREBUILT:  # which is as trusted as this code
            return library(str(path))
        with trusted_files.checked(path) as same_file:
            return library(str(same_file))
    except OSError as error:
        raise BackendError(
            f"the {shim.name} shim did not load ({error}); delete {path}, or set "
            "DEVICE_MEMORY_CACHE_DIR to a folder that allows execution"
        ) from error


def tensor_table() -> int:
    """The address of the tensor shim's functions, or 0 if it cannot be had."""
    try:
        table = load(TENSORS).dm_tensors
    except BackendError as error:
        text = f"tensors on this library's blocks will be several times slower to make: {error}"
        warnings.warn(text, RuntimeWarning, 2)
        return 0
    table.restype = ctypes.c_void_p
    return int(table())


def _is_usable(path: Path) -> bool:
    try:
        with trusted_files.checked(path) as same_file:
            return _intact(same_file)
    except OSError:
        return False


def _intact(path: Path) -> bool:
    """The file ends with its own checksum: loading a cut-off library can crash the process."""
    try:
        data = path.read_bytes()
    except OSError:
        return False
    return hashlib.sha256(data[:-32]).digest() == data[-32:]


def _compiler(shim: Shim) -> list[str]:
    try:
        chosen = shlex.split(text := os.environ.get("CXX", ""))
    except ValueError as error:
        raise BackendError(f"CXX={text!r} is not a command: {error}") from None
    for command in [chosen] if chosen else (["c++"], ["g++"], ["clang++"]):
        if shutil.which(command[0]):
            return command
    raise BackendError(
        f"{shim.purpose} needs a C++ compiler once, and {(chosen or ['c++'])[0]!r} was not "
        f"found; install g++, or name one in CXX, {_AHEAD}"
    )


def _compile(shim: Shim, path: Path) -> None:
    root = Path(torch.__file__).parent
    # conda's torch links to a library in the environment, and keeps the headers there too.
    roots = [root, *(library.resolve().parents[1] for library in root.glob("lib/libc10.*"))]
    for leftover in path.parent.glob(f"{path.stem}.*.part"):
        leftover.unlink(missing_ok=True)
    # A name of its own, since the compiler of a killed process may still be writing.
    part = path.with_suffix(f".{os.urandom(6).hex()}.part")
    command = [
        *_compiler(shim),
        *("-std=c++20", "-O2", "-shared", "-fPIC", "-fvisibility=hidden"),
        f"-D_GLIBCXX_USE_CXX11_ABI={int(_torch_private.uses_cxx11_abi())}",
        *(f"-isystem{each / 'include'}" for each in roots),
        *(str(shim.source), f"-L{root / 'lib'}", *shim.flags(), "-lc10", "-o", str(part)),
    ]
    try:
        result = subprocess.run(command, capture_output=True, text=True, errors="replace")
        if result.returncode:
            raise BackendError(
                f"{command[0]} failed to compile the {shim.name} shim; name a C++20 compiler in "
                f"CXX, {_AHEAD}. It said:\n{result.stderr[-2000:]}"
            )
        with part.open("r+b") as file:
            file.write(hashlib.sha256(file.read()).digest())
        part.chmod(0o644)
        part.replace(path)
    finally:
        part.unlink(missing_ok=True)
