"""The native build. All else is in pyproject.toml.

The C++ is linked once, as one library. The Cython modules that stand on it find it beside them.
"""

import os
from concurrent.futures import ThreadPoolExecutor
from glob import glob
from pathlib import Path

from Cython.Build import cythonize
from setuptools import Distribution, Extension, setup
from setuptools.command.build_ext import build_ext

NATIVE = "memory/_native"
FLAGS = ["-std=c++17", "-O3", "-g0", "-fno-plt"]
CORE_FLAGS = ["-Wall", "-Wextra", "-fno-semantic-interposition"]
# These come last, so that a checked build can undo -O3 and -g0.
MORE_FLAGS = os.environ.get("DEVICE_MEMORY_BUILD_FLAGS", "").split()
JOBS = min(os.cpu_count() or 1, 8)


def extension(name: str, sources: list[str], flags: list[str]) -> Extension:
    return Extension(
        name,
        sources,
        language="c++",
        include_dirs=[f"{NATIVE}/src", "memory"],
        depends=sorted(glob("memory/**/*.hpp", recursive=True)),
        extra_compile_args=FLAGS + flags + MORE_FLAGS,
        extra_link_args=["-pthread", "-ldl", "-Wl,-Bsymbolic", *MORE_FLAGS],
    )


CORE = extension("memory._native.libcore", sorted(glob(f"{NATIVE}/src/*/*.cpp")), CORE_FLAGS)
SOURCES = sorted(glob(f"{NATIVE}/*.pyx") + glob("device_contexts/*.pyx"))
ON_THE_CORE = [path for path in SOURCES if "_native.cpp cimport" in Path(path).read_text()]


def module_name(path: str) -> str:
    return path.removesuffix(".pyx").replace("/", ".")


class BuildModules(build_ext):
    def build_extensions(self) -> None:
        """The core comes first, with its many sources compiled side by side."""
        core, *others = everything = self.extensions
        with ThreadPoolExecutor(JOBS) as threads:
            core.extra_objects = list(threads.map(self.compile_for_core, core.sources[1:]))
        path = Path(self.get_ext_fullpath(core.name))
        core.extra_link_args.append(f"-Wl,-soname,{path.name}")
        sources, core.sources = core.sources, core.sources[:1]
        core.depends += core.extra_objects
        self.build_extension(core)
        for module in others:
            if module.name in map(module_name, ON_THE_CORE):
                module.extra_link_args += [str(path), "-Wl,-rpath,$ORIGIN"]
        self.extensions = others
        super().build_extensions()
        self.extensions, core.sources = everything, sources

    def compile_for_core(self, source: str) -> str:
        (made,) = self.compiler.compile(
            [source],
            self.build_temp,
            include_dirs=CORE.include_dirs,
            extra_postargs=CORE.extra_compile_args,
        )
        return made


class WithData(Distribution):
    def has_data(self) -> bool:
        """An editable install asks by this name, and otherwise leaves `data_files` out."""
        return True


modules = [extension(module_name(path), [path], []) for path in SOURCES]
setup(
    ext_modules=[
        CORE,
        *cythonize(
            modules,
            build_dir="build/cython",
            compiler_directives={"language_level": 3, "auto_pickle": False, "binding": False},
        ),
    ],
    # From a wheel's folder for data, this leads to the one that is installed as site-packages.
    data_files=[("../platlib", ["_device_memory/device-memory.pth"])],
    distclass=WithData,
    cmdclass={"build_ext": BuildModules},
    options={"build_ext": {"parallel": JOBS}},
)
