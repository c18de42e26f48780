"""The native build. All else is in pyproject.toml."""

import os
from glob import glob

from Cython.Build import cythonize
from setuptools import Extension, setup

NATIVE = "memory/_native"
FLAGS = ["-std=c++17", "-O3", "-g0", "-fvisibility=hidden", "-fno-plt"]
# These come last, so that a sanitizer build can undo -O3 and -g0.
MORE_FLAGS = os.environ.get("DEVICE_MEMORY_BUILD_FLAGS", "").split()


def extension(name: str, *more_sources: str) -> Extension:
    return Extension(
        f"memory._native.{name}",
        [f"{NATIVE}/{source}" for source in (f"{name}.pyx", *more_sources)],
        language="c++",
        include_dirs=[NATIVE, "memory"],
        depends=sorted(glob(f"{NATIVE}/**/*.hpp", recursive=True)),
        extra_compile_args=FLAGS + MORE_FLAGS,
        extra_link_args=["-pthread", "-ldl", *MORE_FLAGS],
    )


setup(
    ext_modules=cythonize(
        [
            extension("pool", "interpreter.cpp", "interpreter_public.cpp"),
            *map(extension, ("handles", "devices", "dispatch", "signals", "system")),
            Extension(
                "device_contexts._calls",
                ["device_contexts/_calls.pyx"],
                extra_compile_args=["-g0", *MORE_FLAGS],
            ),
        ],
        build_dir="build/cython",
        compiler_directives={"language_level": 3, "auto_pickle": False, "binding": False},
    ),
    options={"build_ext": {"parallel": min(os.cpu_count() or 1, 4)}},
)
