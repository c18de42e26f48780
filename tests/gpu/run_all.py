"""`make gpu`: builds, times and tests on whatever this Python has, offline and against a deadline.

A GPU may be to hand only briefly. So each step is a process of its own, a failure or a crash ends
nothing but that step, and all output goes to one file as it comes.
"""

import argparse
import os
import shutil
import signal
import subprocess
import sys
import tempfile
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from importlib import metadata
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
PACKAGES = ("torch", "setuptools", "cython", "numpy", "pytest", "triton", "jax", "cupy-cuda13x")
# These fill the device or read its free memory, and so cannot run beside others.
ALONE = ("test_cuda_virtual.py", "test_cuda_pages.py", "test_cuda_fallback.py")
NO_TESTS_LEFT = 5  # pytest's exit status


class Run:
    def __init__(self, folder, results, seconds):
        self.folder, self.results, self.verdicts = folder, results, []
        self.start, self.seconds, self.lock = time.monotonic(), seconds, threading.Lock()
        self.env = os.environ | {
            "PYTHONPATH": str(folder),
            "DEVICE_MEMORY_CACHE_DIR": str(folder / "shims"),
            "TEST_SHIM_CACHE": str(folder / "shims"),
            "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1",
            # With the default of 8, a paused stream would hold up others that share its queue.
            "CUDA_DEVICE_MAX_CONNECTIONS": "32",
        }

    def write(self, text):
        with self.lock:
            for file in (self.results, sys.stdout):
                print(text, file=file, flush=True)

    def step(self, name, *arguments, most=180, **env):
        """Gives the exit status, or None if time ran out."""
        began = time.monotonic()
        status, left = None, min(most, self.start + self.seconds - began)
        with tempfile.TemporaryFile("w+", errors="replace") as output:
            if left > 1:
                process = subprocess.Popen(
                    [sys.executable, *arguments],
                    cwd=self.folder,
                    env=self.env | env,
                    stdout=output,
                    stderr=subprocess.STDOUT,
                    start_new_session=True,
                )
                try:
                    status = process.wait(left)
                except subprocess.TimeoutExpired:
                    os.killpg(process.pid, signal.SIGKILL)
            words = {0: "ok", NO_TESTS_LEFT: "no tests left", None: "OUT OF TIME"}.get(
                status, f"FAILED with status {status}"
            )
            self.verdicts.append(f"{name}: {words}, {time.monotonic() - began:.0f} s")
            output.seek(0)
            self.write(f"\n## {self.verdicts[-1]}\n{output.read()}")
        return status

    def tests(self, name):
        """A failure can leave a device unusable, so the tests after it get a new process."""
        started = self.folder / f"{name}.started"
        started.touch()
        options = (
            "-x",
            "-q",
            "-rsP",
            "--tb=short",
            "--capture=sys",
            "--show-capture=stdout",
            f"tests/gpu/{name}",
        )
        while True:
            before = started.read_text()
            status = self.step(name, "-m", "pytest", *options, GPU_TESTS_STARTED=str(started))
            if status == 0 or started.read_text() == before:
                return


def copy_sources(folder):
    """Without pyproject.toml, which an older setuptools refuses, and without built modules."""
    skipped = shutil.ignore_patterns("*.so", "__pycache__")
    packages = ("memory", "device_contexts", "_device_memory")
    for name in (*packages, "tests", "bench", "examples", "docs"):
        shutil.copytree(ROOT / name, folder / name, ignore=skipped)
    shutil.copy(ROOT / "setup.py", folder)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    default = Path(os.environ.get("OUT") or ROOT / "build", "gpu-results.txt")
    parser.add_argument("--results", type=Path, default=default)
    parser.add_argument("--seconds", type=float, default=465)
    arguments = parser.parse_args()
    arguments.results.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory() as folder, arguments.results.open("w") as results:
        run = Run(Path(folder), results, arguments.seconds)
        found = {each.name.lower(): each.version for each in metadata.distributions()}
        run.write(f"Python {sys.version.split()[0]}, {os.cpu_count()} cores")
        run.write(", ".join(f"{name} {found.get(name, 'absent')}" for name in PACKAGES))
        copy_sources(run.folder)
        if run.step("build", "setup.py", "--quiet", "build_ext", "--inplace") == 0:
            run.step("shims", "-m", "memory", "build-shim")
            run.step("places", "-m", "memory", "info")
            run.step("figures", "bench/gpu.py", most=120)
            names = sorted(path.name for path in (ROOT / "tests/gpu").glob("test_*.py"))
            for name in ALONE[:-1]:
                run.tests(name)
            with ThreadPoolExecutor(min(os.cpu_count() or 1, 8)) as pool:
                list(pool.map(run.tests, [name for name in names if name not in ALONE]))
            run.tests(ALONE[-1])
            run.step("engine", "bench/engine.py", "--place=cuda", most=60)
            peers = ("--conda-prefix", str(ROOT / "build/mallocs"))
            run.step("threads", "bench/threads.py", "--rounds=3", *peers, most=120)
        took = time.monotonic() - run.start
        run.write("\n".join([f"\n## Summary, {took:.0f} s", *run.verdicts]))
    print(f"All of this is in {arguments.results}")
    return not all(": ok, " in verdict for verdict in run.verdicts)


if __name__ == "__main__":
    sys.exit(main())
