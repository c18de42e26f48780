"""Whatever the parsers are given, only our typed errors come out."""

import contextlib
import copy
import io
import json
import pickle
import struct
import tempfile
import zlib
from pathlib import Path

import attrs
import journals
import pytest
from helpers import SAMPLES
from hypothesis import given
from hypothesis import strategies as st
from seeded import SEEDED

import memory
from device_contexts import DeviceDescriptor
from memory.cli import main
from memory.interface.options import Options
from memory.interface.sizes import parse_size

WORDS = ["cpu", "cuda", "sim", "GPU", "pool", "none", "GiB", "nan", "1e9", *":=,%.- 019\0٣²"]
TEXT = st.text() | st.lists(st.sampled_from(WORDS), max_size=6).map("".join)
ATOMS = st.one_of(TEXT, st.none(), st.booleans(), st.integers(), st.integers(-1, 3), st.floats())
KEYS = TEXT | st.sampled_from(["name", "capacity", "size", "line", "filename"])
VALUES = st.recursive(
    ATOMS, lambda v: st.lists(v, max_size=3) | st.dictionaries(KEYS, v, max_size=3), max_leaves=6
)
TRACE = (SAMPLES / "trace-1.pickle").read_bytes()
DESCRIPTOR = (SAMPLES / "descriptor-1.json").read_bytes()


@st.composite
def damaged_bytes(draw, whole):
    data = bytearray(whole)
    for _ in range(draw(st.integers(1, 3))):
        at = draw(st.integers(0, len(data)))
        data[at : at + draw(st.integers(0, 4))] = draw(st.binary(max_size=4))
    return bytes(data)


def spots(node):
    for key in node if isinstance(node, dict) else range(len(node)):
        yield node, key
        if isinstance(node[key], dict | list):
            yield from spots(node[key])


@st.composite
def damaged_tree(draw, whole):
    tree = copy.deepcopy(whole)
    for _ in range(draw(st.integers(1, 3))):
        node, key = draw(st.sampled_from(list(spots(tree))))
        if draw(st.booleans()):
            node[key] = draw(VALUES)
        elif node is not tree or len(tree) > 1:
            del node[key]
    return tree


@SEEDED
@given(VALUES)
def test_places(value):
    with contextlib.suppress(memory.PlaceError, memory.InvalidTypeError):
        place = memory.Place.of(value)
        assert memory.Place.of(str(place)) is place


@SEEDED
@given(VALUES)
def test_sizes(value):
    with contextlib.suppress(memory.InvalidValueError, memory.InvalidTypeError):
        assert 0 <= parse_size(value, "size", lambda: 1000) < 2**63


@SEEDED
@given(st.dictionaries(st.sampled_from([*attrs.fields_dict(Options), "other"]), VALUES, max_size=2))
def test_options(options):
    try:
        memory.init(**options)
    except memory.Error:
        assert not memory.MemoryUtils.instance().initialized
    else:
        assert memory.alloc("cpu", 0).nbytes == 0
    finally:
        memory.shutdown()


@SEEDED
@given(
    st.one_of(
        VALUES,
        damaged_bytes(DESCRIPTOR),
        damaged_bytes(b"0%8%6%0%NVIDIA A10G"),
        damaged_tree(json.loads(DESCRIPTOR)).map(json.dumps),
    )
)
def test_descriptors(text):
    with contextlib.suppress(memory.FormatError, memory.InvalidTypeError):
        descriptor = DeviceDescriptor.parse(text)
        assert DeviceDescriptor.parse(descriptor.serialize()) == descriptor


def check_trace(folder, command, data):
    (path := folder / "trace.pickle").write_bytes(data)
    page = [str(folder / "page.html")] * command.endswith("html")
    with (
        contextlib.redirect_stdout(io.StringIO()),
        contextlib.redirect_stderr(io.StringIO()) as err,
    ):
        status = main([*command.split(), *page, str(path)])
    assert err.getvalue().count("\n") == (status == 2)


@pytest.mark.parametrize("command", ["report", "report --html", "replay"])
@SEEDED
@given(data=damaged_bytes(TRACE) | damaged_tree(pickle.loads(TRACE)).map(pickle.dumps))
def test_traces(tmp_path, command, data):
    check_trace(tmp_path, command, data)


def saved(journal):
    with tempfile.TemporaryDirectory() as folder:
        return journal.save(Path(folder, "journal"), ended=False).read_bytes()


JOURNAL = saved(journals.every_kind())
WRITTEN = [at for at in range(0, len(JOURNAL), 4) if any(JOURNAL[at : at + 4])]
EXTREMES = st.sampled_from([0, 1, 4096, 2**31, 2**32 - 1, 2**62, 2**63, 2**64 - 1])


@st.composite
def damaged_fields(draw):
    """Most of a journal is zeros, so the damage is aimed at the rest."""
    data = bytearray(JOURNAL)
    for _ in range(draw(st.integers(1, 4))):
        at = draw(st.sampled_from(WRITTEN))
        new = draw(st.binary(min_size=1, max_size=8) | EXTREMES.map(struct.Struct("<Q").pack))
        data[at : at + len(new)] = new
    return bytes(data[: draw(st.none() | st.sampled_from(WRITTEN))])


@st.composite
def damaged_notes(draw):
    journal = journals.every_kind()
    process = journal.processes[0]
    notes = draw(damaged_tree([json.loads(line) for line in process.lines]))
    process.lines = [json.dumps(note).encode() + b"\n" for note in notes]
    return saved(journal)


JOURNAL_2 = saved(journals.every_kind(2))
EVENTS = journals.packed(next(journals.every_kind().processes[0].event_bodies()))


def with_events(data):
    """Damage that the compression's checksum does not catch."""
    stored = zlib.compress(data)
    return JOURNAL_2 + struct.pack("<4sIIII", b"dmc2", 1, 0, len(stored), len(data)) + stored


@pytest.mark.filterwarnings("error::RuntimeWarning")
@pytest.mark.parametrize("command", ["report", "report --html", "replay"])
@SEEDED
@given(
    data=damaged_bytes(JOURNAL)
    | damaged_fields()
    | damaged_notes()
    | damaged_bytes(JOURNAL_2)
    | damaged_bytes(bytes(EVENTS)).map(with_events)
)
def test_journals(tmp_path, command, data):
    check_trace(tmp_path, command, data)
