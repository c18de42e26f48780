"""The programs in examples/, and the Python in the README and the docs."""

import re

import pytest
import torch
from helpers import ROOT, child, python
from pages import PAGES, anchors, examples

EXAMPLES = examples("python")
NO_GPU = {"CUDA_VISIBLE_DEVICES": ""} if torch.backends.cuda.is_built() else {}


@pytest.mark.parametrize("name", EXAMPLES)
def test_a_pages_example_runs_and_prints_what_the_page_shows(name, tmp_path):
    code, shown = EXAMPLES[name]
    assert child(code, cwd=tmp_path, env=NO_GPU) == shown.strip()


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for file, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / file if file else page
        assert target.exists() and (not anchor or anchor in anchors(target)), (file, anchor)


@pytest.mark.parametrize(
    ("example", "devices", "text"),
    [
        ("framework_core.py", "0", "Idle, cpu holds: weights 12.80 MiB, tenant 0 B"),
        ("framework_core.py", "1", "sleeps, sim:0 holds: weights 0 B, tenant 0 B"),
        ("overlap.py", "0", "total 18790481920, expected 18790481920"),
        ("overlap.py", "1", "sim:0: total 18790481920"),
        ("opaque_backend.py", "0", "toy passes all"),
    ],
)
def test_an_example_runs(example, devices, text):
    result = python(ROOT / "examples" / example, env={"DEVICE_MEMORY_SIM_DEVICES": devices})
    assert (result.returncode, text in result.stdout) == (0, True), result.stdout + result.stderr


def test_the_servers_answers_do_not_depend_on_its_budget():
    def serve(*budget):
        output = python(ROOT / "examples/framework_core.py", *budget, loaded="torch").stdout
        return int(re.search(r"(\d+) preemptions", output)[1]), re.findall("tokens: .*", output)

    tight, ample = serve(), serve("--budget", "1GiB")
    assert (tight[0] > 0, ample[0], len(ample[1])) == (True, 0, 8)
    assert tight[1] == ample[1]
