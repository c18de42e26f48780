"""Who holds a block: its role, its module, and the user's own line."""

import pickle

import journals as j
import pytest
from journals import BACKWARD, CALL, LOADER, OPTIMIZER, TORCH, Journal, run, user

from memory.recording.owners import Frame, owner_lines
from memory.report.read import reading


@pytest.fixture
def process():
    return Journal().process()


@pytest.fixture
def roles(process, tmp_path):
    """By the size of the block."""

    def read():
        found = {}
        for history in reading.read(process.journal.save(tmp_path / "trace")).histories:
            names, groups = history.groups("role")
            found |= {
                size: names[g] for size, g in zip(history.sizes.tolist(), groups, strict=True)
            }
        return [found[size] for size in sorted(found)]

    return read


@pytest.fixture
def report(process, tmp_path, capsys):
    return lambda *options: run(capsys, "report", process.journal.save(tmp_path / "t"), *options)


@pytest.mark.parametrize(
    ("frames", "module", "role"),
    [
        ([CALL], "", "activations"),
        ([], "fc", "activations"),
        ([BACKWARD], "", "temporaries"),
        ([BACKWARD, CALL], "outer", "temporaries"),
        ([(f"{TORCH}/autograd/__init__.py", 5, "grad"), CALL], "", "temporaries"),
        ([CALL, BACKWARD], "", "activations"),
        ([OPTIMIZER, CALL], "", "other"),
        ([CALL, OPTIMIZER], "", "activations"),
        ([(f"{TORCH}/nn/parallel/distributed.py", 5, "_pre_forward"), CALL], "", "gradients"),
        ([LOADER], "", "batches"),
        ([CALL, LOADER], "", "batches"),
        ([(f"{TORCH}/multiprocessing/reductions.py", 5, "rebuild_storage_fd")], "", "batches"),
        ([("/app/pytorch/utils/data/x.py", 1, "_call_impl")], "", "other"),
    ],
)
def test_the_stack_gives_the_role(process, roles, frames, module, role):
    process.alloc(1, *frames, user(1), module=module)
    assert roles() == [role]


def test_the_order_over_all_places_finds_the_loss_and_a_batchs_copy(process, roles):
    steps = [
        ("other", "cuda:0", user(1)),
        ("batches", "shared", LOADER),
        ("other", "cpu", user(2)),
        ("batches", "cuda:0", user(2)),
        ("activations", "cuda:0", CALL),
        ("activations", "cpu", user(3)),
        ("other", "cpu"),
        ("activations", "cuda:0", user(3)),
        ("temporaries", "cuda:0"),  # backward
        ("other", "cuda:0", user(4)),
        ("activations", "cuda:0", CALL),
        ("other", "cuda:0", user(5)),
        ("batches", "shared", LOADER),
        ("other", "cuda:0", user(6)),
        ("temporaries", "cuda:0"),
    ]
    for size, (_, place, *frames) in enumerate(steps, 1):
        process.alloc(size, *frames, place=place)
    assert roles() == [role for role, *_ in steps]


def test_a_step_between_forward_and_backward_means_no_loss(process, roles):
    process.alloc(1, CALL), process.alloc(2, user(1)), process.step(), process.alloc(3, BACKWARD)
    assert roles() == ["activations", "other", "temporaries"]


def test_the_last_label_wins_for_the_block_that_was_live_then(process, roles, report):
    process.free(process.alloc(1, CALL, address=64, place="cuda:0"))
    block = process.alloc(2, CALL, address=64, place="cuda:0")
    process.alloc(3, address=128)
    process.label(block, "optimizer", "a"), process.label(block, "gradients", "b")
    process.free(block)
    process.label(block, "parameters", "too late")
    process.alloc(4, CALL, address=64, place="cuda:0")
    assert roles() == ["activations", "gradients", "other", "activations"]
    process.label(process.alloc(9, place="cuda:0"), "parameters", "c")
    assert report("--json")[1]["peak"]["by_module"][0]["name"] == "c"


def test_a_snapshots_block_may_label_its_event(capsys, tmp_path):
    block = {"size": 8, "state": "active_allocated", "role": "parameters", "module": "fc"}
    snapshot = {
        "segments": [{"address": 0, "total_size": 8, "blocks": [block]}],
        "device_traces": [[{"action": "alloc", "addr": 0, "size": 8}]],
        "device_memory": {"version": 1, "places": ["cuda:0"], "dropped": 0},
    }
    snapshot["device_memory"]["mapped"] = [{"size": 5, "module": "embed"}]
    (path := tmp_path / "trace").write_bytes(pickle.dumps(snapshot))
    cpu, cuda = (each["peak"] for each in run(capsys, "report", path, "--json"))
    assert cpu["by_module"] == [{"name": "embed", "bytes": 5, "blocks": 0, "mapped": 5}]
    assert (cuda["by_role"][0]["name"], cuda["by_module"][0]["name"]) == ("parameters", "fc")


def test_mapped_parameters_are_set_apart_in_every_table(process, report):
    process.mapped(1, 7, "gone before")
    process.event(j.UNMAPPED, 1, 7, place=0)
    process.free(process.label(process.alloc(100, user(1)), "parameters", "fc"))
    process.mapped(2, 1000, "fc"), process.mapped(2, 1000, "fc"), process.mapped(3, 30, "embed")
    process.event(j.UNMAPPED, 3, 30, place=0)
    peak = report("--json")[0]["peak"]
    assert (peak["bytes"], peak["mapped"], peak["by_line"][0]["bytes"]) == (100, 1030, 100)
    assert peak["by_role"] == [{"name": "parameters", "bytes": 1130, "blocks": 1, "mapped": 1030}]
    assert [(row["name"], row["bytes"]) for row in peak["by_module"]] == [
        ("fc", 1100),
        ("embed", 30),
    ]
    text = " ".join(report().split())
    assert "100 B 9% 1 parameters 1.01 KiB 91% mapped parameters" in text
    assert text.count("1.01 KiB 91% mapped parameters 1.10 KiB 100% 1 Total") == 3


def test_modules_roll_up_and_tables_are_cut(process, report):
    for layer in range(12):
        for part in ("attn", "mlp"):
            process.alloc(100 + layer, user(1), module=f"h.{layer}.{part}")
    text = " ".join(report("--by", "module", "--depth", 2, "--top", 2).split())
    assert (
        "222 B 9% 2 h.11 220 B 9% 2 h.10 2.04 KiB 83% 20 (10 more) 2.47 KiB 100% 24 Total" in text
    )


def test_mapped_parameters_alone_give_a_cpu_entry(process, report):
    process.mapped(2, 1000, "fc")
    assert [(each["place"], each["peak"]["mapped"]) for each in report("--json")] == [("cpu", 1000)]


LINEAR = (f"{TORCH}/nn/modules/linear.py", 9, "forward")
LLAMA = ("/env/lib/python3.12/site-packages/transformers/llama.py", 5, "forward")
OWN = "/app/train.py:1 in main"


@pytest.mark.parametrize(
    ("frames", "lines"),
    [
        ([LINEAR, LLAMA, CALL, user(1), user(2)], (OWN, "transformers/llama.py:5 in forward")),
        ([LINEAR, CALL, user(1), LLAMA], (OWN, "torch/nn/modules/linear.py:9 in forward")),
        ([("Alloc.cpp", 7, "malloc"), ("??", 0, "f"), user(1)], (OWN, "")),
        ([("<eval_with_key>.3", 4, "f"), user(1)], (OWN, "<eval_with_key>.3:4 in f")),
        (
            [("/tmp/torchinductor_me/a.py", 4, "f"), user(1)],
            (OWN, "/tmp/torchinductor_me/a.py:4 in f"),
        ),
        ([("/usr/lib/python3.12/json/a.py", 4, "f"), user(1)], (OWN, "json/a.py:4 in f")),
        ([("<frozen os>", 4, "f"), user(1)], (OWN, "<frozen os>:4 in f")),
        ([("/usr/dist-packages/a.py", 4, "f"), user(1)], (OWN, "a.py:4 in f")),
        ([LINEAR, LLAMA, ("/env/bin/serve", 8, "<module>")], (f"{LLAMA[0]}:5 in forward", "")),
        ([("Alloc.cpp", 7, "malloc"), LINEAR], (f"{LINEAR[0]}:9 in forward", "")),
        ([("Alloc.cpp", 7, "malloc")], ("Alloc.cpp:7 in malloc", "")),
    ],
)
def test_the_owner_is_the_users_own_line(frames, lines):
    assert owner_lines([Frame(*frame) for frame in frames]) == lines


def test_a_line_is_split_by_its_libraries_lines_unless_one_holds_most(process, report):
    process.alloc(30, LINEAR, user(1))
    process.alloc(20, LLAMA, user(1)), process.alloc(20, LINEAR, LLAMA, user(1))
    library = "transformers/llama.py:5 in forward"
    (row,) = report("--json")[0]["peak"]["by_line"]
    assert [(part["bytes"], part["blocks"]) for part in row.pop("libraries")] == [(40, 2), (30, 1)]
    assert row == {"name": OWN, "bytes": 70, "blocks": 3, "library": library}
    assert f"70 B 100% 3 {OWN} 40 B 57% 2 through {library} 30 B" in " ".join(report().split())
    process.alloc(500, LLAMA, user(1))
    assert f"{OWN}, through {library}" in report()
