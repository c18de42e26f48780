"""Signal handlers: their exceptions arrive, scopes close, and our threads keep out."""

import functools
import signal

import greenlet
import pytest
from helpers import ROOT, MiB, allocated, child, python

import device_contexts
import memory
from memory.backends import pending


@pytest.fixture
def ringing():
    def ring(*_):
        raise TimeoutError

    before = signal.signal(signal.SIGUSR1, ring)
    yield lambda: signal.raise_signal(signal.SIGUSR1)
    signal.signal(signal.SIGUSR1, before)


def test_random_signals_reach_the_program_and_leave_no_scope_open():
    result = python(ROOT / "tests/stress/interrupts.py", "--signals", 150)
    assert (result.returncode, result.stderr) == (0, ""), result.stdout + result.stderr


@pytest.mark.parametrize("error", [KeyboardInterrupt(), SystemExit(3), TimeoutError()])
def test_a_handlers_exception_in_a_callback_arrives_after_the_other_callbacks(cpu, error):
    def ring(*_):
        raise error

    steps, block = [], memory.alloc(cpu, 1)
    block.on_free(lambda: signal.raise_signal(signal.SIGUSR1))
    block.on_free(lambda: steps.append("second callback"))
    before = signal.signal(signal.SIGUSR1, functools.partial(ring))
    try:
        with pytest.raises(type(error)) as caught:
            block.free()
            steps.append("too far")
    finally:
        signal.signal(signal.SIGUSR1, before)
    assert (caught.value, steps, allocated()) == (error, ["second callback"], 0)


@pytest.mark.parametrize("error", [ValueError(), IndexError()])
def test_a_handlers_exception_is_not_taken_for_an_error_that_we_expect(sim, error, monkeypatch):
    def ring(*_):
        raise error

    stream = device_contexts.get(sim).new_stream()
    stream.pause(), stream.launch(int)
    memory.record_stream(memory.alloc(sim, 1), stream)
    before = signal.signal(signal.SIGUSR1, ring)
    try:
        with monkeypatch.context() as patch, pytest.raises(type(error)):
            patch.setattr(stream, "can_wait", lambda: signal.raise_signal(signal.SIGUSR1))
            pending.poll()
    finally:
        signal.signal(signal.SIGUSR1, before)
        stream.resume()


def test_a_callback_runs_on_the_main_thread_as_any_code_does(cpu):
    block, found = memory.alloc(cpu, 1), []
    block.on_free(lambda: found.append(signal.signal(signal.SIGUSR1, signal.SIG_DFL)))
    block.free()
    assert len(found) == 1


def test_ctrl_c_arrives_while_a_callback_has_switched_greenlet(cpu):
    block = memory.alloc(cpu, 1)
    block.on_free(greenlet.getcurrent().switch)
    (freeing := greenlet.greenlet(block.free)).switch()
    before = signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job has none
    try:
        with pytest.raises(KeyboardInterrupt):
            signal.raise_signal(signal.SIGINT)
    finally:
        signal.signal(signal.SIGINT, before)
        freeing.switch()
    assert freeing.dead


def test_an_interrupt_leaves_no_lock_held():
    child("""
        import signal
        from memory.interface.threads import ProcessLock
        lock = ProcessLock()
        def use():
            with lock():
                pass
        def spin():
            signal.setitimer(signal.ITIMER_REAL, 1e-4)
            while True:
                use()
        signal.signal(signal.SIGALRM, signal.default_int_handler)
        for _ in range(2000):
            try:
                spin()
            except KeyboardInterrupt:
                assert not lock()._is_owned()
    """)


def test_a_scope_undoes_all_its_steps_whichever_fails_or_is_interrupted(ringing):
    steps, rings = [], [ringing]

    def open_it(undo):
        undo.add(steps.append, "first")
        undo.add(lambda: 1 / 0)
        undo.add(lambda: (rings and rings.pop()(), steps.append("restarted")))
        return 5

    with pytest.raises(TimeoutError) as caught, memory.Scope(open_it) as value:
        steps.append(value)
    assert steps == [5, "restarted", "first"]
    assert isinstance(caught.value.__context__, ZeroDivisionError)


def test_a_handlers_error_is_not_taken_for_a_drivers(whole_segments, sim, ringing, monkeypatch):
    backend = memory.get_backend(sim)
    free = backend.free
    monkeypatch.setattr(backend, "free", lambda *args: (ringing(), free(*args)))
    memory.alloc(sim, 2 * MiB)
    with pytest.raises(TimeoutError):
        memory.release(sim)
    assert memory.usage(sim).free == memory.usage(sim).total


@pytest.mark.parametrize("wait", ["stream.synchronize()", "descriptor.activate(x).__enter__()"])
def test_a_wait_that_never_ends_can_be_interrupted(wait):
    code = f"""
        import signal, warnings, torch, device_contexts, memory
        warnings.simplefilter("ignore")
        memory.init(sim_devices=[("A", "sm_80"), ("B", "sm_90")])
        descriptor, ctx = device_contexts.DeviceDescriptor.of("sim:1"), device_contexts.get()
        x, stream = ctx.empty(4), ctx.stream
        stream.pause(), stream.launch(print)
        signal.signal(signal.SIGALRM, signal.default_int_handler), signal.alarm(1)
        try:
            {wait}
        except KeyboardInterrupt:
            print(device_contexts.current_place())
    """
    assert child(code, timeout=60) == "sim:0"


def test_a_streams_thread_blocks_all_signals_and_the_callers_mask_stays(sim):
    stream, masks = device_contexts.get(sim).new_stream(), []
    before = signal.pthread_sigmask(signal.SIG_BLOCK, [])
    stream.launch(lambda: masks.append(signal.pthread_sigmask(signal.SIG_BLOCK, [])))
    stream.synchronize()
    assert masks == [signal.valid_signals() - {signal.SIGKILL, signal.SIGSTOP}]
    assert signal.pthread_sigmask(signal.SIG_BLOCK, []) == before


def test_a_scope_still_decorates(sim):
    utils = memory.MemoryUtils.instance()
    probe = utils.override(get_limit=lambda place: 5)(lambda: memory.get_limit("cpu"))
    assert (probe(), probe(), memory.get_limit("cpu")) == (5, 5, None)
    assert str(device_contexts.use("sim:1")(device_contexts.current_place)()) == "sim:1"
