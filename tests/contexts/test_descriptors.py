import json
import warnings

import attrs
import pytest
import torch
from helpers import filled, read

import memory
from device_contexts import DeviceDescriptor, current_place, set_current
from memory import Place

A10, A40, H100 = ("NVIDIA A10G", "sm_86"), ("NVIDIA A40", "sm_86"), ("NVIDIA H100", "sm_90")
SAVED = DeviceDescriptor(
    kind="cuda", index=0, vendor="nvidia", name=A10[0], architecture="sm_86", capability=(8, 6)
)
FIELDS = json.loads(SAVED.serialize())


@pytest.mark.parametrize("name", ["NVIDIA A10G", "100% fast", 'a "b" \\ \n é 显卡'])
def test_names_survive(name):
    memory.init(sim_devices=[H100, (name, "sm_86")])
    descriptor = DeviceDescriptor.of("sim:1")
    assert (descriptor.name, descriptor.index, descriptor.capability) == (name, 1, (8, 6))
    assert DeviceDescriptor.parse(descriptor.serialize()) == descriptor


def test_the_tensorrt_string_goes_both_ways():
    assert SAVED.serialize("tensorrt") == "0%8%6%0%NVIDIA A10G"
    assert DeviceDescriptor.parse("\ufeff 0%8%6%0%NVIDIA A10G\r\n") == SAVED
    assert DeviceDescriptor.parse("1%8%7%1%Orin").serialize("tensorrt") == "1%8%7%1%Orin"
    for bad in ({"name": "100%"}, {"capability": None}):
        with pytest.raises(memory.InvalidValueError, match="TensorRT"):
            attrs.evolve(SAVED, **bad).serialize("tensorrt")


@pytest.mark.parametrize("encoding", [None, "utf-8", "utf-8-sig", "utf-16"])
def test_text_parses_as_people_save_it(encoding):
    text = json.dumps(dict(reversed(FIELDS.items())) | {"note": "mine"}, indent="\t")
    text = f"  {text}\n\n".replace("\n", "\r\n")
    assert DeviceDescriptor.parse(text.encode(encoding) if encoding else f"\ufeff{text}") == SAVED


def test_text_cut_short_is_refused():
    text = SAVED.serialize()
    for cut in (*(text[:n] for n in range(len(text))), "0%8%6%0%", "0%8%6"):
        with pytest.raises(memory.FormatError):
            DeviceDescriptor.parse(cut)


@pytest.mark.parametrize(
    ("change", "text"),
    [
        ({"abi": 7}, "ABI 7.*ABI 1; upgrade"),
        ({"abi": "1"}, "'abi' must be a whole number, got '1'"),
        ({"index": True}, "'index'.*True"),
        ({"capability": [8]}, r"'capability'.*\[8\]"),
        ({"name": "x" * 65536}, "at most 65536 bytes"),
        ({"kind": ""}, "'kind' must be a name, got ''"),
        ({"kind": " "}, "'kind' must be a name, got ' '"),
    ],
)
def test_damage_is_named(change, text):
    with pytest.raises(memory.FormatError, match=text):
        DeviceDescriptor.parse(json.dumps(FIELDS | change))


@pytest.mark.parametrize(
    ("devices", "current", "chosen"),
    [
        ([A10, H100, A10], 2, 2),
        ([A10, H100, A10], 1, 0),
        ([H100, A10], 0, 1),
        ([A40, A10], 0, 1),
        ([H100, A40, A40], 2, 2),
    ],
)
def test_the_most_compatible_device_wins(devices, current, chosen):
    memory.init(sim_devices=devices)
    set_current(f"sim:{current}")
    assert SAVED.resolve() is Place("sim", chosen)
    assert (SAVED.switch_required() is None) == (current == chosen)


def test_no_match_lists_wanted_and_found():
    memory.init(sim_devices=[H100])
    with pytest.raises(memory.PlaceError, match=r"A10G \(nvidia sm_86\); found NVIDIA H100.*sim:0"):
        SAVED.resolve()
    assert "sm_90" in SAVED.switch_required("sim:0")
    assert DeviceDescriptor.of("cpu").resolve() is Place("cpu")


def test_activate_switches_warns_once_and_moves_inputs():
    memory.init(sim_devices=[("Old card", "sm_70"), A10])
    buffer, target = memory.Buffer("sim:0", 3), Place("sim", 1)
    memory.copy(buffer, b"abc")
    here = filled(target, b"x").tensor(torch.uint8)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        for _ in range(2):
            with SAVED.activate({"x": [torch.arange(3)]}, buffer, here, 5) as inputs:
                assert current_place() is target
            assert current_place() is Place("sim", 0)
    assert [("Old card" in str(w.message), w.filename) for w in caught] == [(True, __file__)]
    tree, moved, same, number = inputs
    assert memory.place_of(tree["x"][0]) is moved.place is target
    assert (tree["x"][0].tolist(), read(moved), number) == ([0, 1, 2], b"abc", 5)
    assert same is here
