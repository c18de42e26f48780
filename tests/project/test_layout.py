"""The seams between the folders."""

import ast
import re
import subprocess
from pathlib import Path

import pytest
from helpers import ROOT, child

import memory

FEATURES = ("hooks", "shared", "loader", "recording", "job", "report", "ext", "testing", "cli")


def test_the_core_works_with_every_feature_deleted():
    code = f"""
        import sys
        sys.modules.update({{f"memory.{{name}}": None for name in {FEATURES}}})
        import torch, memory, device_contexts
        memory.init(sim_devices=1, limit="1GiB")
        with device_contexts.get() as ctx, memory.tag("kv"), memory.measure(ctx.place) as scope:
            memory.copy(ctx.buffer(4, max_nbytes=8), memory.Buffer("pinned").alloc(4))
        print(scope.peak, memory.headroom("cpu") > 0, memory.release() > 0)
        memory.init(idle_seconds=10)
        memory.uninstall()
        memory.shutdown()
    """
    assert child(code) == "4 True True"


@pytest.mark.parametrize(
    "path",
    [*ROOT.glob("device_contexts/*.py"), *ROOT.glob("examples/*.py")],
    ids=lambda path: path.name,
)
def test_contexts_and_examples_use_public_names_alone(path):
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.ImportFrom) and node.module.partition(".")[0] == "memory":
            assert node.module == "memory"
            assert {alias.name for alias in node.names} <= set(memory.__all__)
        elif isinstance(node, ast.Attribute) and ast.unparse(node.value) == "memory":
            assert node.attr in (*memory.__all__, "testing")
        elif isinstance(node, ast.Attribute) and node.attr[0] == "_" and node.attr[1] != "_":
            assert ast.unparse(node.value) == "self", ast.unparse(node)


NATIVE = ROOT / "memory/_native"
MAY_INCLUDE = {
    "os": set(),
    "pool": {"os"},
    "hooks": {"os", "pool", "_shims"},
    "record": {"os", "pool"},
    "shared": {"os", "pool"},
    "job": {"os", "pool", "record", "shared"},
    "cpython": {"os", "pool", "record", "job"},
}


def test_native_includes_point_down_the_layers():
    assert {each.name for each in (NATIVE / "src").iterdir()} == set(MAY_INCLUDE)
    for path in NATIVE.glob("src/*/*"):
        text, layer = path.read_text(), path.parent.name
        included = {name.partition("/")[0] for name in re.findall(r'#include "(.*)"', text)}
        assert included <= MAY_INCLUDE[layer] | {layer}, path
        assert layer == "cpython" or "Python.h" not in text, path


def test_each_native_layer_has_a_test_and_each_module_stands_alone():
    tested = {path.stem for path in ROOT.glob("tests/native/*.cpp")}
    assert tested == set(MAY_INCLUDE) - {"cpython"}  # which every test of stacks and tags uses
    assert not list(NATIVE.rglob("*.pxi"))


def test_the_cores_state_exists_once():
    """A variable that a header defined would have a copy in each module."""
    built = Path(memory.__file__).parent / "_native"
    modules = [path for path in built.glob("*.so") if not path.name.startswith("libcore")]
    symbols = subprocess.check_output(["nm", "--demangle", "--defined-only", *modules], text=True)
    assert len(modules) > 10
    assert not re.findall(r" [BDuV] (dm::.*)", symbols)


def late_imports(node, in_function=False):
    """Those in functions, outside `with no_fork()`. torch is loaded by whoever has a tensor."""
    if isinstance(node, ast.With) and ast.unparse(node.items[0]).endswith("no_fork()"):
        return []
    if isinstance(node, ast.Import | ast.ImportFrom):
        text = ast.unparse(node)
        return [text] if in_function and not re.match(r"\w+ torch\b", text) else []
    in_function |= isinstance(node, ast.FunctionDef)
    return [text for each in ast.iter_child_nodes(node) for text in late_imports(each, in_function)]


def test_no_import_in_a_users_program_can_be_cut_off_by_a_fork():
    elsewhere = re.compile("memory/(cli|report|testing|job/supervisor|_importing)")
    for path in ROOT.glob("memory/**/*.py"):
        if not elsewhere.match(str(path.relative_to(ROOT))):
            assert not late_imports(ast.parse(path.read_text())), path
    for path in NATIVE.glob("*.pyx"):
        before = re.findall(r"(.*)\n +(?:from \S+ )?import \w", path.read_text())
        assert {line.strip() for line in before} <= {"with no_fork():"}, path


@pytest.mark.parametrize(
    ("module", "use"),
    [
        ("memory.recording.traces", "memory.snapshot()"),
        ("memory.shared.place", "memory.alloc('shared', 1)"),
        ("memory.services.wrapping", "memory.Allocation.wrap(bytearray(1))"),
        ("psutil", "memory.usage('cpu')"),
    ],
)
def test_a_fork_waits_for_another_threads_first_use(module, use):
    code = f"""
        import os, signal, sys, threading, time, memory
        memory.init()
        sys.modules.pop({module!r}, None)
        inside = threading.Event()

        def stall(frame, event, _):
            if frame.f_globals["__name__"] == {module!r} and not inside.is_set():
                inside.set()
                time.sleep(0.3)

        threading.setprofile(stall)
        threading.Thread(target=lambda: {use}).start()
        assert inside.wait(30)
        if not os.fork():
            signal.alarm(20)
            {use}
            os._exit(0)
        print(os.wait()[1])
    """
    assert child(code, env={"PYTHONWARNINGS": "ignore"}) == "0"


def test_no_feature_loads_a_module_that_acts_before_a_fork(tmp_path):
    """A fork that had waited for its import would run only its handler for afterwards."""
    code = f"""
        import os, torch, memory
        memory.init()
        register = os.register_at_fork
        os.register_at_fork = lambda **each: print(each) if "before" in each else register(**each)
        os.environ.update(DEVICE_MEMORY_CACHE_DIR={str(tmp_path)!r}, CXX="false")
        try:
            memory.install()
        except memory.BackendError:
            print("tried to compile")
        with memory.record(stacks=True) as trace:
            memory.SharedList([1]), memory.usage("cpu")
        trace.report()
    """
    assert child(code) == "tried to compile"


def test_the_interpreter_caches_a_lookup_in_the_package():
    code = """
        import dis, memory
        def lookup():
            return memory.alloc
        for _ in range(1000):
            lookup()
        print(*(each.opname for each in dis.get_instructions(lookup, adaptive=True)))
    """
    assert "LOAD_ATTR_MODULE" in child(code).split()
