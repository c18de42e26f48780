"""What a release promises: its public names and signatures, and the files that it wrote.

`samples/public.txt` may gain lines, and a signature may gain optional parameters. No other sample
is ever changed: a new version of a format adds one.
"""

import ast
import inspect
import json
import pickle
import pickletools
import shutil
from pathlib import Path

import attrs
import pytest
from helpers import SAMPLES, python, read

import device_contexts
import memory
import memory.testing
from memory import cli
from memory.interface.options import Options

SPECIAL = (
    "__call__",
    "__enter__",
    "__dlpack__",
    "__dlpack_device__",
    "__cuda_array_interface__",
    "__cuda_stream__",
)


def signature(function):
    parameters = inspect.signature(function).parameters.values()
    return inspect.Signature([each.replace(annotation=each.empty) for each in parameters])


def native_signatures():
    """From the stub, since compiled methods carry none."""
    stub = ast.parse((Path(memory.__file__).parent / "_native/handles.pyi").read_text())
    found = {}
    for cls in (node for node in stub.body if isinstance(node, ast.ClassDef)):
        for method in (node for node in cls.body if isinstance(node, ast.FunctionDef)):
            for argument in ast.walk(method.args):
                argument.annotation = None
            found[f"{cls.name}.{method.name}"] = f"({ast.unparse(method.args)})"
    return found


def class_surface(path, cls, native):
    own = [base for base in cls.__mro__ if base.__module__.startswith(("memory", "device_"))]
    if issubclass(cls, Exception):
        yield f"{path} < {', '.join(base.__name__ for base in cls.__bases__)}"
        return
    made = cls.__new__ if cls in (memory.Place, memory.Usage, memory.TagStats) else cls.__init__
    by_users = inspect.isfunction(made) and not getattr(cls, "_is_protocol", False)
    yield f"{path}{signature(cls) if by_users else ''}"
    names = {name for base in own for name in (*vars(base), *inspect.get_annotations(base))}
    for name in sorted(name for name in names if name[0] != "_" or name in SPECIAL):
        member = inspect.unwrap(getattr(cls, name, None))
        if inspect.isfunction(member) or inspect.ismethod(member):
            yield f"{path}.{name}{signature(member)}"
        else:
            yield f"{path}.{name}{native.get(member.__qualname__, '') if callable(member) else ''}"


def surface():
    native = native_signatures()
    for package in (memory, memory.testing, device_contexts):
        for name in package.__all__:
            path, value = f"{package.__name__}.{name}", getattr(package, name)
            if isinstance(value, type) and path != "device_contexts.DeviceInfo":
                yield from class_surface(path, value, native)
            else:
                yield f"{path}{signature(value) if inspect.isroutine(value) else ''}"
    yield from (f"memory.init({name}=)" for name in attrs.fields_dict(Options))
    for name, command in cli._parser()._actions[-1].choices.items():
        flags = [flag for action in command._actions for flag in action.option_strings]
        yield from (
            f"python -m memory {name} {flag}" for flag in flags if flag not in ("-h", "--help")
        )


def test_the_public_surface_is_as_pinned():
    assert list(surface()) == (SAMPLES / "public.txt").read_text().splitlines()


@pytest.mark.parametrize("package", [memory, memory.testing, device_contexts])
def test_nothing_else_looks_public(package):
    members = inspect.getmembers(package, lambda value: not inspect.ismodule(value))
    names = {name for name, _ in members if name[0] != "_"}
    assert names - {"load_ipython_extension"} == set(package.__all__)  # which IPython looks for


def test_descriptor_1():
    descriptor = device_contexts.DeviceDescriptor.parse(
        (SAMPLES / "descriptor-1.json").read_bytes()
    )
    assert attrs.astuple(descriptor) == ("sim", 1, "nvidia", "A10G é", "sm_86", (8, 6), False)


def test_buffer_1(sim):
    data = (SAMPLES / "buffer-1.pickle").read_bytes()
    buffer = pickle.loads(data)
    assert (str(buffer.place), read(buffer)) == ("sim:1", bytes(range(256)))
    assert memory.tag_stats("sim:1")["weights"].current == 256
    texts = [text for _, text, _ in pickletools.genops(pickle.dumps(buffer))]
    assert not [text for text in texts if isinstance(text, str) and "._" in text]


def test_shared_list_1(cpu):
    items = pickle.loads((SAMPLES / "shared-list-1.pickle").read_bytes())
    assert (str(items.place), list(items)) == ("shared", [{"id": 1}, "é", None])
    texts = [text for _, text, _ in pickletools.genops(pickle.dumps(items))]
    assert not [text for text in texts if isinstance(text, str) and "._" in text]


def test_trace_1(capsys):
    path = str(SAMPLES / "trace-1.pickle")
    assert cli.main(["report", path, "--json"]) == 0
    cpu, sim = json.loads(capsys.readouterr().out)
    assert (cpu["place"], cpu["allocated_before"], cpu["peak"]["bytes"]) == ("cpu", 1000, 3_001_000)
    assert cpu["peak"]["by_tag"][0] == {"name": "model/kv", "bytes": 3_000_000, "blocks": 1}
    assert (sim["place"], sim["failures"][0]["bytes"]) == ("sim:0", 2**31)
    assert sim["never_freed"]["by_line"] == [
        {"name": "app.py:9 in <module>", "bytes": 500, "blocks": 1}
    ]
    assert cli.main(["replay", path, "--capacity", "3MB"]) == 1


@pytest.mark.parametrize(("version", "line"), [(1, 5), (2, 4)])
@pytest.mark.parametrize("ending", ["ended", "killed"])
def test_journals(capsys, version, line, ending):
    assert cli.main(["report", str(SAMPLES / f"journal-{version}-{ending}.gz"), "--json"]) == 0
    parent, child = json.loads(capsys.readouterr().out)
    assert (parent["cut_short"], child["peak"]["bytes"]) == (ending == "killed", 7000)
    assert parent["peak"]["by_tag"][0] == {"name": "kv", "bytes": 3_000_000, "blocks": 1}
    assert parent["never_freed"]["by_line"][0]["name"] == f"/tmp/app/job.py:{line} in <module>"
    assert parent["job"]["peak"]["processes"][0]["name"] == "job.py"


def test_summary_1(tmp_path):
    """Users' tools read it, so a new one has all its keys. `run` also knows it for a summary."""
    stored = json.loads((SAMPLES / "summary-1.json").read_text())
    path = Path(shutil.copy(SAMPLES / "summary-1.json", tmp_path))
    (tmp_path / "job.py").write_text("import numpy; held = numpy.ones(30_000_000, numpy.uint8)")
    result = python(
        "-m", "memory", "run", "--job-limit=1GiB", "--summary", path, tmp_path / "job.py"
    )
    assert result.returncode == 0, result.stderr
    new = json.loads(path.read_text())
    for then, now in ((stored, new), (stored["processes"][0], new["processes"][0])):
        assert {key: type(now[key]) for key in then} == {key: type(then[key]) for key in then}
    assert new != stored
    assert new["processes"][0]["allocated"] == stored["processes"][0]["allocated"]
