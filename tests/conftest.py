import compileall
import gc
import multiprocessing
import os
from pathlib import Path

import pytest

import memory
from memory.interface import kinds

pytest_plugins = ["pytester"]
os.environ.update(
    OMP_WAIT_POLICY="passive",  # idle threads would spin on the other workers' cores
    # These two cost more than the few kernels that the tests compile.
    TORCHINDUCTOR_CPP_CACHE_PRECOMPILE_HEADERS="0",
    TORCHINDUCTOR_VEC_ISA_OK="1",
)


@pytest.fixture(scope="session", autouse=True)
def _session(tmp_path_factory):
    for name in [name for name in os.environ if name.startswith("DEVICE_MEMORY_")]:
        del os.environ[name]
    built = os.environ.get("TEST_SHIM_CACHE")  # where they have been built ahead
    folder = tmp_path_factory.getbasetemp()
    if "PYTEST_XDIST_WORKER" in os.environ:
        folder = folder.parent  # so that the workers build each shim once
    os.environ["DEVICE_MEMORY_CACHE_DIR"] = built or str(folder / "shims")
    # In an old cache, torch reuses kernels from a CPU with wider vectors, and computes wrongly.
    os.environ["TORCHINDUCTOR_CACHE_DIR"] = str(folder / "inductor")
    # Under PYTHONDONTWRITEBYTECODE each child would compile the package again.
    compileall.compile_dir(Path(memory.__file__).parent, quiet=2)
    multiprocessing.set_start_method("fork", force=True)  # the default until Python 3.14
    multiprocessing.set_forkserver_preload(["torch"])


@pytest.hookimpl(wrapper=True)
def pytest_collection():
    gc.disable()  # importing makes many objects, and little garbage
    try:
        return (yield)
    finally:
        gc.enable()


@pytest.fixture(scope="module", autouse=True)
def _short_collections():
    """Every refused allocation collects, and torch alone has 200,000 objects."""
    gc.collect()
    gc.freeze()


@pytest.fixture(autouse=True)
def _clean_slate(monkeypatch):
    """Each test starts before init(), with no registered back end."""
    monkeypatch.setattr(kinds, "registered", {})
    yield
    memory.shutdown()


@pytest.fixture
def cpu():
    memory.init()
    return memory.Place("cpu")


@pytest.fixture
def sim():
    memory.init(sim_devices=2)
    return memory.Place("sim", 0)


@pytest.fixture(
    params=[
        *("cpu-pool", "cpu-direct", "cpu-torch"),
        *("pinned-pool", "pinned-direct", "sim:0-pool", "sim:0-direct", "shared-pool", "disk-pool"),
    ]
)
def place(request):
    """Each place that needs no hardware, under each of its strategies."""
    name, strategy = request.param.split("-")
    memory.init(sim_devices=2, strategy={name: strategy})
    return memory.Place.of(name)


@pytest.fixture
def whole_segments(monkeypatch):
    """The pools of `sim` work as on a device that has no virtual memory."""
    monkeypatch.setattr("memory.allocators.pool_strategy.pool_page_size", lambda *_: 0)
