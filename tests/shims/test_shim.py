"""Building and caching the torch hook."""

import hashlib
import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from helpers import ROOT, child, eventually, python, together

import memory
from memory._shims import shim, toolkits

USE = """
    import torch, memory
    memory.init(), memory.install()
    x = torch.ones(10)
    print(memory.stat_current("allocated", "cpu"))
"""


@pytest.fixture(autouse=True)
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("DEVICE_MEMORY_CACHE_DIR", str(tmp_path / "cache"))
    return tmp_path / "cache"


def compiler(folder, body):
    path = folder / "cxx"
    path.write_text(f"#!/bin/sh\n{body}\n")
    path.chmod(0o755)
    return {"CXX": str(path)}


def test_a_shim_from_the_wheel_serves_its_own_torch_build_alone(tmp_path, monkeypatch, cache):
    built = shim.build()
    monkeypatch.setattr(shim, "PREBUILT", cache.rename(tmp_path / "wheel"))
    monkeypatch.setenv("CXX", "no-such-compiler")
    assert (shim.build(), cache.exists()) == (shim.PREBUILT / built.name, False)
    monkeypatch.setattr(shim.torch, "__version__", "2.99.0")
    with pytest.raises(memory.BackendError, match=r"needs a C\+\+ compiler"):
        shim.build()


def test_processes_that_start_at_once_compile_once(tmp_path):
    env = compiler(tmp_path, f'echo run >> {tmp_path}/log; exec c++ "$@"')
    assert together(*[lambda: child(USE, env=env)] * 3) == ["40"] * 3
    assert (tmp_path / "log").read_text() == "run\n"


def test_a_process_killed_while_compiling_blocks_no_other(tmp_path, cache):
    env = compiler(tmp_path, 'for last; do :; done; echo half > "$last"; exec sleep 600')
    command = [sys.executable, "-m", "memory", "build-shim"]
    with subprocess.Popen(command, env=os.environ | env, start_new_session=True) as process:
        try:
            assert eventually(lambda: list(cache.glob("*.part")), 60)
            process.kill()  # its compiler lives on
            assert child(USE) == "40"
        finally:
            os.killpg(process.pid, 9)
    assert not list(cache.glob("*.part"))


def test_a_shim_built_ahead_needs_no_compiler_and_a_damaged_one_is_rebuilt():
    path = shim.library_path()
    assert python("-m", "memory", "build-shim").stdout.strip() == str(path)
    assert child(USE, env={"CXX": "no-such-compiler"}) == "40"
    path.write_bytes(path.read_bytes()[:5000])
    assert child(USE) == "40"
    assert path.stat().st_size > 5000


def test_each_torch_build_has_its_own(monkeypatch):
    before = shim.library_path()
    monkeypatch.setattr("torch.__version__", "9.9")
    assert shim.library_path() != before


def test_it_builds_where_the_headers_are_outside_torchs_folder_as_in_conda(tmp_path, monkeypatch):
    link = tmp_path / "torch" / "lib" / "libc10.so"
    link.parent.mkdir(parents=True)
    link.symlink_to(Path(torch.__file__).parent / "lib" / link.name)
    monkeypatch.setattr("torch.__file__", str(tmp_path / "torch" / "__init__.py"))
    assert b"dm_register" in shim.build().read_bytes()


def test_a_failing_compiler_is_quoted(tmp_path, monkeypatch):
    monkeypatch.setenv("CXX", compiler(tmp_path, "echo too old >&2; exit 1")["CXX"])
    with pytest.raises(memory.BackendError, match=r"(?s)C\+\+20.*too old"):
        shim.build()


@pytest.mark.parametrize(
    ("env", "advice"),
    [
        ({"CXX": "'g++"}, 'CXX="\'g\\+\\+" is not a command'),
        ({"CXX": "no-such-compiler"}, "'no-such-compiler' was not found; install g"),
        (
            {"DEVICE_MEMORY_CACHE_DIR": f"{__file__}/cache"},
            "set DEVICE_MEMORY_CACHE_DIR to a writable folder",
        ),
    ],
)
def test_without_the_shim_the_error_says_what_to_do_and_all_else_works(env, advice):
    code = f"""
        import numpy, pytest, torch, memory
        memory.init()
        with pytest.raises(memory.BackendError, match={advice!r}):
            memory.install()
        unhooked = numpy.empty(5)
        memory.install(torch=False)
        with pytest.warns(RuntimeWarning, match="slower.*" + {advice!r}) as caught:
            held = numpy.empty(1), memory.Buffer("cpu").alloc(1), memory.Buffer("cpu").alloc(1)
        assert len(caught) == 1
        print(memory.stat_current("allocated", "cpu"))
    """
    assert child(code, env=env) == "10"


def test_with_no_compiler_tensors_come_through_python_and_pass_the_same_tests(tmp_path):
    files = [
        next(ROOT.glob(f"tests/*/test_{name}.py"))
        for name in ("handles", "exports", "sleep", "buffer_growth", "copy", "max_nbytes")
    ]
    arguments = (
        "-q",
        "-x",
        "-p",
        "no:cacheprovider",
        "-k",
        "not (no_python or from_the_shim or inductor)",
    )
    env = {"CXX": "no-such-compiler", "TEST_SHIM_CACHE": ""}
    result = python(
        "-m", "pytest", *arguments, *files, env=env, cwd=tmp_path, loaded="torch._dynamo"
    )
    assert result.returncode == 0, result.stdout[-3000:]


def test_the_trackers_xpu_branch_compiles_against_torchs_headers():
    include = Path(torch.__file__).parent / "include"
    command = ["c++", "-std=c++20", "-fsyntax-only", "-DDM_XPU", f"-isystem{include}"]
    result = subprocess.run([*command, shim.TRACKER.source], capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    assert ("-DDM_XPU" in shim.TRACKER.flags()) == (not torch.backends.cuda.is_built())


def test_missing_cuda_headers_are_named_with_their_package(tmp_path, monkeypatch):
    (tmp_path / "cuda_runtime_api.h").touch()
    monkeypatch.setattr("torch.version.cuda", "13.0")
    monkeypatch.setattr(toolkits, "_cuda_folders", lambda version: [tmp_path])
    with pytest.raises(memory.BackendError, match=r"crt/host_defines\.h.*nvidia-cuda-crt"):
        shim.build(shim.TRACKER)


def planted(path, tmp_path):
    """A whole shim, by its checksum, that leaves a mark if it is loaded."""
    source = tmp_path / "planted.c"
    source.write_text(
        "#include <stdio.h>\n"
        f'__attribute__((constructor)) void run() {{ fopen("{tmp_path}/ran", "w"); }}'
    )
    path.parent.mkdir(exist_ok=True)
    subprocess.run(["cc", "-shared", "-fPIC", source, "-o", path], check=True)
    path.write_bytes(path.read_bytes() + hashlib.sha256(path.read_bytes()).digest())


@pytest.mark.parametrize("flaw", ["open folder", "open file", "foreign file", "foreign folder"])
def test_a_shim_that_another_user_could_have_written_is_not_loaded(tmp_path, cache, flaw):
    planted(path := shim.library_path(), tmp_path)
    flawed = cache if "folder" in flaw else path
    if "open" in flaw:
        flawed.chmod(0o777)
    elif os.geteuid() == 0:
        os.chown(flawed, 65534, -1)
    else:
        pytest.skip("needs to give a file away")
    assert child(USE) == "40"
    assert child(USE, env={"CXX": "no-such-compiler"}) == "40"
    assert not (tmp_path / "ran").exists()


def test_a_subfolder_that_others_can_write_is_refused_by_name(cache):
    (own := cache / f"user-{os.geteuid()}").mkdir(parents=True)
    cache.chmod(0o777)
    own.chmod(0o777)
    with pytest.raises(memory.BackendError, match=f"another user.*{own.name}"):
        shim.build()
