"""docs/reference.md, which docs/reference.py writes from the docstrings and the parsers."""

import argparse
import importlib
import importlib.util
import re

import attrs
import pytest
from helpers import ROOT

from memory import cli
from memory.interface.options import Options
from memory.interface.slots import SLOTS

PAGE = (ROOT / "docs/reference.md").read_text()


@pytest.fixture
def generator():
    spec = importlib.util.spec_from_file_location("reference", ROOT / "docs/reference.py")
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


def section(title):
    found = re.search(rf"^#+ (?:class )?{re.escape(title)}\n(.*?)(?=^#+ |\Z)", PAGE, re.M | re.S)
    assert found, f"the reference has no entry for {title}"
    return found[1]


def test_the_page_is_current(generator):
    assert generator.render().splitlines() == PAGE.splitlines(), "run `make docs`"


@pytest.mark.parametrize("package", ["memory", "device_contexts", "memory.testing"])
def test_every_public_name_and_member_is_there(package):
    """By the objects themselves, where the generator goes by the source."""
    module, missing = importlib.import_module(package), []
    for name in module.__all__:
        value, text = getattr(module, name), section(f"{package}.{name}")
        if not isinstance(value, type) or name in ("MemoryMethods", "MemoryUtils"):
            continue  # those two have an attribute for each slot
        if not text.strip().startswith("The same as"):
            own = [each for each in vars(value) if each[0] != "_"]
            missing += [
                f"{name}.{each}" for each in own if not re.search(rf"- `(\w+\.)?{each}\b", text)
            ]
    assert missing == []


def test_every_slot_and_option_is_there():
    assert tuple(re.findall(r"^- `(\w+)", section("Slots"), re.M)) == SLOTS
    for name in attrs.fields_dict(Options):
        assert f"| `{name}` | `DEVICE_MEMORY_{name.upper()}` |" in section("Options")


def test_every_command_and_flag_is_there():
    (commands,) = [a for a in cli._parser()._actions if isinstance(a, argparse._SubParsersAction)]
    for name, parser in commands.choices.items():
        text = section(f"device-memory {name}")
        for flag in {f for a in parser._actions for f in a.option_strings} - {"-h", "--help"}:
            assert re.search(rf"`{flag}[ `]", text), (name, flag)


@pytest.mark.parametrize(
    ("text", "name"),
    [
        ('"""The cap in bytes, or None."""', "get_limit"),
        ('"""Whether there is a table."""', "MemoryUtils.initialized"),
        ("  # whether `address` works", "Backend.addressable"),
    ],
)
def test_a_name_with_no_docstring_is_refused(generator, text, name):
    read = generator.source
    generator.source = lambda module: read(module).replace(text, "")
    with pytest.raises(generator.UndocumentedError, match=name):
        generator.render()


def test_a_flag_with_no_help_is_refused(generator, monkeypatch):
    monkeypatch.setattr(cli.info, "add_arguments", lambda parser: parser.add_argument("--all"))
    with pytest.raises(generator.UndocumentedError, match="--all of the command info"):
        generator.render()
