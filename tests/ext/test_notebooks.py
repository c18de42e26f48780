"""`%%memory` and `Trace.report()`, in a real kernel."""

import contextlib
import sys

import journals
import pytest
from helpers import COMMAND
from jupyter_client.manager import KernelManager

import memory
from memory.report.read import reading


@contextlib.contextmanager
def kernel(folder, *launcher):
    """Gives a function that runs a cell, and gives its outputs by their types."""
    manager = KernelManager(transport="ipc", ip=str(folder / "k"))
    manager.kernel_spec.argv[:1] = *launcher, sys.executable
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("IPYTHONDIR", str(folder))
        manager.start_kernel(cwd=folder)
    client = manager.client()

    def run(code):
        outputs = {}

        def keep(message):
            outputs[message["msg_type"]] = message["content"]

        client.execute_interactive(code, output_hook=keep, timeout=180)
        return outputs

    try:
        client.start_channels()
        client.wait_for_ready(180)
        yield run
    finally:
        client.stop_channels()
        manager.shutdown_kernel(now=True)


@pytest.fixture(scope="module")
def cell(tmp_path_factory):
    with kernel(tmp_path_factory.mktemp("kernel")) as run:
        assert "error" not in run("%load_ext memory\nimport memory, numpy, torch")
        yield run


def test_a_recorded_kernel_names_its_cells_and_only_the_lines_that_allocate(tmp_path, capsys):
    with kernel(tmp_path, COMMAND, "run", "--record", "t") as run:
        run("def load():\n    return numpy.ones(1 << 20)")
        run("import numpy")
        run("token = 'secret'\nkept = load(), numpy.ones(1 << 21)\ntext = 'é' * len(kept[0])")
        run("import time; time.sleep(1)")
    (row,) = journals.run(capsys, "report", tmp_path / "t", "--json")
    assert [each["name"] for each in row["peak"]["by_line"][:2]] == [
        "Cell In[3]:2 in <module>: kept = load(), numpy.ones(1 << 21)",
        "Cell In[1]:2 in load: return numpy.ones(1 << 20)",
    ]
    trace = reading.read(tmp_path / "t")
    lines = {site.origin.line for detail in trace.job[-1].details.values() for site in detail.sites}
    assert "Cell In[3]:3 in <module>: text = 'é' * len(kept[0])" in lines
    assert "secret" not in str([each.frames for each in trace.histories[0].origins])


def test_the_magic_names_cells_and_their_text_and_keeps_the_cells_result(cell):
    defined = cell("def embed():\n    return torch.ones(1 << 18)  # <b>$x$")["execute_input"]
    outputs = cell("%%memory\n\nbig = numpy.ones(1 << 20)\nkept = [embed() for _ in range(30)]\n7")
    number, shown = outputs["execute_input"]["execution_count"], outputs["display_data"]["data"]
    assert f"Cell In[{number}]:3 in <module>: big = numpy.ones(1 << 20)" in shown["text/plain"]
    growth = shown["text/html"].split("Growth")[1].split("</table>")[0]
    assert (
        f"In[{defined['execution_count']}]:2 in embed: return torch.ones(1 &lt;&lt; 18)" in growth
    )
    assert "<b>" not in shown["text/html"]
    assert outputs["execute_result"]["data"]["text/plain"] == "7"
    assert cell("len(kept)")["execute_result"]["data"]["text/plain"] == "30"


def test_a_cell_that_fails_is_reported_and_fails(cell):
    outputs = cell("%%memory --by line\nx = torch.ones(1 << 20)\n1 / 0")
    assert outputs["error"]["ename"] == "ZeroDivisionError"
    assert "4.00 MiB" in outputs["display_data"]["data"]["text/plain"]
    assert "got 0" in cell("%%memory --top 0\npass")["error"]["evalue"]


def test_a_refusals_advice_frees_what_the_last_error_holds(cell):
    cell("def fail():\n    held = memory.alloc('cpu', 600 << 20)\n    1 / 0")
    cell("memory.init(); memory.set_limit('cpu', '1GiB')")
    cell("fail()")
    attempt = "try:\n    memory.alloc('cpu', 600 << 20)\nexcept MemoryError as e:\n    print(e)"
    assert "another error, such as 1/0" in cell(attempt)["stream"]["text"]
    cell("1/0")
    assert "stream" not in cell(attempt)


def test_a_traces_report_is_text_and_html(cpu):
    with memory.record(stacks=True) as trace, memory.tag("<kv>"):
        memory.alloc("cpu", 1000)
    report = trace.report(by="tag")
    assert "1000 B 100% 1 <kv>" in " ".join(report.split())
    assert "&lt;kv&gt;</td>" in report._repr_html_()
    with pytest.raises(ValueError, match="got 'colour'"):
        trace.report(by="colour")
