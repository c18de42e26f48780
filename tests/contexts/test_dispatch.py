import pytest
import torch

import device_contexts
import memory


@pytest.fixture
def stub():
    stub = device_contexts.DispatchStub("scale")
    for kind in ("cpu", "sim", "hip"):
        stub.register(kind)(lambda x, *args, kind=kind, **options: (kind, args, options))
    return stub


def test_it_goes_by_place_tensor_or_handle(stub, sim):
    on_sim = device_contexts.get(sim).empty(4)
    firsts = {
        "cpu": ["cpu", "pinned", torch.device("cpu"), torch.ones(1), memory.alloc("cpu", 1)],
        "sim": [sim, "sim", on_sim, on_sim[1:], memory.Buffer(sim), memory.alloc(sim, 1).view()],
        "hip": ["cuda:3", "ROCm", torch.device("cuda", 1)],
    }
    for _ in range(2):  # the second round is answered from the cache
        for kind, values in firsts.items():
            for first in values:
                assert stub(first, 1, by=2) == (kind, (1,), {"by": 2})


def test_the_error_lists_what_is_registered_now(stub):
    with pytest.raises(memory.UnsupportedError, match=r"support meta; it supports cpu, cuda, sim$"):
        stub(torch.ones(1, device="meta"))
    stub.register("mps")(print)
    with pytest.raises(NotImplementedError, match=r"support xpu; it supports cpu, cuda, mps, sim$"):
        stub("xpu")


def test_bad_uses_are_named(stub):
    with pytest.raises(memory.InvalidValueError, match="already has a function for cuda"):
        stub.register("xpu", "cuda")(print)
    assert stub.kinds == ("cpu", "cuda", "sim")
    with pytest.raises(memory.PlaceError, match="'cdua'"):
        stub.register("cdua")
    with pytest.raises(memory.InvalidTypeError, match="by position"):
        stub(x="cpu")
    with pytest.raises(memory.InvalidTypeError, match=r"\[1\]"):
        stub([1])


def test_an_empty_tensor_is_on_its_device_too(stub, sim):
    assert stub(torch.ones(1))[0] == "cpu"
    assert stub(device_contexts.get(sim).empty((0, 4)))[0] == "sim"


@pytest.fixture
def kernels():
    cards = ("sm_90", "gfx90a", "gfx942", "sim", "sm_80")
    memory.init(sim_devices=[("", architecture) for architecture in cards])
    stub = device_contexts.DispatchStub("attend")
    stub.register("sim", architecture="gfx942")(lambda x: "gfx942")
    stub.register("sim", vendor="amd")(lambda x: "amd")
    stub.register("sim", vendor="NVIDIA")(lambda x: "nvidia")
    return stub


def test_the_most_specific_function_wins_also_when_it_comes_later(kernels):
    with pytest.raises(
        memory.UnsupportedError, match=r"sim \(sim sim\); it supports sim \(gfx942\)"
    ):
        kernels("sim:3")
    kernels.register("sim", "cpu")(lambda x: "any")
    for late in ("nvidia", "sm_80"):
        for make in (str, lambda place: device_contexts.get(place).empty(1), memory.Buffer):
            found = [kernels(make(f"sim:{index}")) for index in range(5)]
            assert found == ["nvidia", "amd", "gfx942", "any", late]
        if late != "sm_80":
            kernels.register("sim", vendor="nvidia", architecture="sm_80")(lambda x: "sm_80")
    assert kernels(torch.ones(1)) == "any"
    kernels.register("cpu", architecture=device_contexts.info("cpu").architecture)(lambda x: "own")
    assert (kernels(torch.ones(1)), kernels("pinned")) == ("own", "own")


def test_the_choice_follows_the_current_device_and_a_new_table(kernels):
    for index, wanted in enumerate(("nvidia", "amd")):
        with device_contexts.use(index):
            assert (kernels("sim"), kernels("sim:0")) == (wanted, "nvidia")
    memory.shutdown()
    memory.init(sim_devices=[("", "gfx942")])
    assert kernels("sim:0") == "gfx942"


def test_a_bad_or_repeated_target_is_named(kernels):
    with pytest.raises(memory.InvalidValueError, match=r"a function for sim \(amd\)"):
        kernels.register("sim", vendor="amd")(print)
    with pytest.raises(memory.InvalidValueError, match="vendor must be a name or None, got ''"):
        kernels.register("sim", vendor="")
    with pytest.raises(memory.InvalidTypeError, match="architecture must be a string, got 90"):
        kernels.register("sim", architecture=90)
