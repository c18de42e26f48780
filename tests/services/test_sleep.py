"""A sleeping Buffer cannot be used by mistake."""

import copy
import io

import pytest
import torch
from helpers import MiB, child

import memory


@pytest.fixture(params=["cpu", "sim:0"])
def sleeper(request):
    memory.init(sim_devices=1)
    return memory.Buffer(request.param, 4096, max_nbytes=MiB)


USES = {
    "read": lambda x: x.sum(),
    "write": lambda x: x.zero_(),
    "operand": lambda x: torch.ones_like(x) + x,
    "out": lambda x: torch.ones(x.shape, out=x),
    "list": lambda x: x.tolist(),
    "array": lambda x: x.numpy(),
    "print": repr,
    "save": lambda x: torch.save(x, io.BytesIO()),
    "deepcopy": copy.deepcopy,
    "share": lambda x: x.share_memory_(),
    "new view": lambda x: x[1:].T.clone(),
    "compiled": lambda x: torch.compile(torch.sin, backend="aot_eager")(x),
}


@pytest.mark.parametrize("use", USES)
def test_a_sleeping_tensor_raises_and_works_again_after_waking(sleeper, use):
    whole = sleeper.tensor(torch.float32, (8, 8)).fill_(1)
    tensors = whole, whole.T, whole[2:].detach(), sleeper.tensor(torch.float32, (2, 2), 1024)
    sleeper.sleep(keep=False)
    for tensor in tensors:
        with pytest.raises(RuntimeError, match="asleep"):
            USES[use](tensor)
        assert memory.place_of(tensor) is sleeper.place
    assert (whole.shape, whole.dtype, whole.numel()) == ((8, 8), torch.float32, 64)
    sleeper.wake()
    for tensor in tensors:
        assert (type(tensor), tensor.fill_(2).sum()) == (torch.Tensor, 2 * tensor.numel())
    assert whole.data_ptr() == sleeper.ptr


def test_weights_cannot_be_loaded_into_a_sleeping_model_or_trained_through_it(sim):
    buffer, layer = memory.Buffer(sim, max_nbytes=MiB), torch.nn.Linear(4, 4, bias=False)
    layer.weight.data = buffer.alloc((4, 4), torch.float32).fill_(1)
    x = torch.ones(4, 4, requires_grad=True)
    loss = (x * buffer.tensor(torch.float32, 4)).sum()
    buffer.sleep()
    with pytest.raises(RuntimeError, match="asleep"):
        layer.load_state_dict({"weight": torch.zeros(4, 4)})
    with pytest.raises(RuntimeError, match=r"asleep|inplace"):
        loss.backward(retain_graph=True)
    buffer.wake()
    loss.backward()
    assert (type(layer.weight), layer(x).sum(), x.grad.sum()) == (torch.nn.Parameter, 64, 16)


def test_a_resize_while_it_sleeps_leaves_the_tensor_as_it_was(sleeper):
    x = sleeper.tensor(torch.float32, (2, 3))
    sleeper.sleep(keep=False)
    with pytest.raises(RuntimeError, match="asleep"):
        x.resize_(5000)
    assert x.shape == (2, 3)
    sleeper.wake()
    assert x.fill_(1).resize_(5000)[:6].sum() == 6


@pytest.mark.parametrize("place", ["cpu", "sim:0"])
@pytest.mark.parametrize("use", ["array[0]", "array[-1] = 1"])
def test_an_array_on_a_sleeping_buffer_faults(place, use):
    code = f"""
        import os, resource, signal, numpy, memory
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
        signal.signal(signal.SIGSEGV, signal.SIG_DFL)  # not a sanitizer's handler
        memory.init(sim_devices=1)
        buffer = memory.Buffer({place!r}, 5 << 20, max_nbytes=1 << 30)
        array = numpy.frombuffer(buffer.view(), numpy.uint8)
        for wakes in (False, True):
            buffer.sleep(keep=False)
            wakes and buffer.wake()
            if not os.fork():
                {use}
                os._exit(0)
            print(os.WIFSIGNALED(os.wait()[1]))
    """
    assert child(code, env={"PYTHONWARNINGS": "ignore"}).split() == ["True", "False"]
