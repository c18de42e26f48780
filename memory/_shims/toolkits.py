"""What the tracker shim is compiled with: the vendor's headers, which torch's own include."""

from __future__ import annotations

import importlib.util
import os
import shutil
import sys
from pathlib import Path

import torch

from memory._errors import BackendError, UnsupportedError


def tracker_flags() -> list[str]:
    if torch.version.hip:
        folders = [Path(os.environ.get("ROCM_PATH") or "/opt/rocm", "include")]
        folders += _in_package("triton", "backends/amd/include")
        includes = _includes(folders, "hip/hip_runtime.h", advice="name ROCm's folder in ROCM_PATH")
        macros = ["-DDM_ROCM", "-DUSE_ROCM", "-D__HIP_PLATFORM_AMD__"]
        return [*macros, *includes, "-lc10_hip", "-ltorch_cpu"]
    if torch.version.cuda:
        wanted = ("cuda_runtime_api.h", "crt/host_defines.h")
        advice = "install the package nvidia-cuda-crt, or name a CUDA toolkit in CUDA_HOME"
        includes = _includes(_cuda_folders(torch.version.cuda), *wanted, advice=advice)
        return ["-DDM_CUDA", *includes, "-lc10_cuda", "-ltorch_cpu"]
    header = Path(torch.__file__).parent / "include/c10/xpu/XPUCachingAllocator.h"
    if not header.is_file() or b"attachAllocatorTraceTracker" not in header.read_bytes():
        raise UnsupportedError(f"torch {torch.__version__} has no hook for ordinary XPU tensors")
    return ["-DDM_XPU", "-lc10_xpu", "-ltorch_cpu"]


def _cuda_folders(version: str) -> list[Path]:
    """torch's own packages come first. They lack crt/, which Triton and any toolkit have."""
    packages = (f"cu{version.partition('.')[0]}", "cuda_runtime", "cuda_nvcc")
    folders = [each for name in packages for each in _in_package("nvidia", f"{name}/include")]
    folders += _in_package("triton", "backends/nvidia/include")
    nvcc = shutil.which("nvcc")
    homes = [os.environ.get("CUDA_HOME"), nvcc and Path(nvcc).parents[1], "/usr/local/cuda"]
    folders += [Path(home, "include") for home in homes if home]
    return folders + sorted(Path(sys.prefix).glob("targets/*/include"))  # conda's


def _in_package(name: str, folder: str) -> list[Path]:
    spec = importlib.util.find_spec(name)
    return [Path(root, folder) for root in (spec and spec.submodule_search_locations) or ()]


def _includes(folders: list[Path], *headers: str, advice: str) -> list[str]:
    flags = []
    for header in headers:
        found = next((folder for folder in folders if (folder / header).is_file()), None)
        if found is None:
            raise BackendError(f"install(devices=True) needs the header {header} once; {advice}")
        flags.append(f"-idirafter{found}")
    return flags
