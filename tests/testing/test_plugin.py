import memory

TESTS = """
import numpy, pytest, torch, memory

kept = []

def test_inert():
    assert not memory.MemoryUtils.instance().initialized

@pytest.mark.memory_limit("1MiB")
@pytest.mark.parametrize("nbytes", [2**20, 2**20 + 1])
def test_limit(nbytes):
    torch.empty(nbytes, dtype=torch.uint8)

@pytest.mark.memory_limit("1KiB", place="sim:1")
def test_limit_on_a_device(sim_devices):
    memory.alloc(sim_devices[0], 2000)
    memory.alloc(sim_devices[1], 2000)

@pytest.mark.no_memory_leaks
def test_tidy():
    cycle = [torch.ones(10), numpy.ones(10), memory.alloc("cpu", 10), numpy.random.rand(3)]
    cycle.append(cycle)

@pytest.mark.no_memory_leaks
def test_leaky():
    kept.append(torch.ones(256))

@pytest.mark.no_memory_leaks(allow="1KiB")
def test_allowed():
    kept.append(torch.ones(256))

@pytest.mark.parametrize("sim_devices", [[("Big", "sm_90")]], indirect=True)
def test_described(sim_devices):
    assert [memory.device_info(place).name for place in sim_devices] == ["Big"]

def test_nothing_is_left():
    test_inert()
"""


def test_the_markers_and_the_fixture(pytester):
    pytester.makepyfile(test_user=TESTS)
    result = pytester.runpytest_subprocess("--strict-markers", "-rf")
    result.assert_outcomes(passed=6, failed=3)
    result.stdout.fnmatch_lines(
        [
            "*cpu out of memory. Tried to allocate 1.00 MiB (1048577 bytes)*",
            "*sim:1 out of memory.*limit of 1.00 KiB*",
            "*1.00 KiB on cpu, allocated at *test_user.py:25 in test_leaky",
        ]
    )


def test_the_fixture_is_a_library_of_its_own(request):
    memory.init(limit=1000)
    assert [str(place) for place in request.getfixturevalue("sim_devices")] == ["sim:0", "sim:1"]
    assert memory.get_limit("cpu") is None


OUTER = """
import numpy, pytest, memory
memory.init(), memory.install(), memory.tag("kv", limit=100)

@pytest.mark.memory_limit("1MiB")
def test_inner(sim_devices):
    memory.tag("kv", limit=None)

def test_outer():
    with memory.tag("kv"), pytest.raises(MemoryError):
        numpy.empty(100)
"""


def test_the_fixture_gives_the_outer_library_its_hooks_and_budgets_back(pytester):
    pytester.makepyfile(OUTER)
    pytester.runpytest_subprocess().assert_outcomes(passed=2)


HELD = """
import logging, types, warnings, pytest, torch
pytestmark, kept, log = pytest.mark.no_memory_leaks, [], logging.getLogger()
holder = types.SimpleNamespace(x=None)

@pytest.fixture
def weights():
    return torch.ones(100)

def test_logs(caplog):
    log.warning("loss %s", torch.ones(1), extra={"batch": torch.ones(100)})
    log.warning(torch.ones(100))
    assert caplog.messages[0] == "loss tensor([1.])"

def test_logs_an_error():
    def fail(x):
        raise ValueError
    try:
        fail(torch.ones(100))
    except ValueError:
        log.exception("failed")

def test_warns():
    warnings.warn(UserWarning(torch.ones(100)))

def test_uses_pytests_own(record_property, monkeypatch, request, recwarn):
    record_property("loss", torch.ones(100))
    monkeypatch.setattr(holder, "x", torch.ones(100))
    request.getfixturevalue("weights")
    warnings.warn(UserWarning(torch.ones(100)))

def test_logs_and_leaks():
    kept.append(torch.ones(256))
    log.warning("%s and %s", kept[0][:1], torch.ones(100))
"""


def test_what_pytest_holds_is_no_leak(pytester):
    pytester.makepyfile(HELD)
    result = pytester.runpytest_subprocess()
    result.assert_outcomes(passed=4, failed=1)
    result.stdout.fnmatch_lines(["1.00 KiB was never freed:", "*in test_logs_and_leaks"])
