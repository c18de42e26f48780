"""Roles and modules of real programs, which do nothing to have them known."""

import json
import textwrap

import pytest
import torch
from helpers import python
from torch import nn

import memory
from memory.cli import main

MODEL = """
import copy, os, threading, torch
from torch import nn

class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed = nn.Linear(64, 256)
        self.blocks = nn.ModuleList(
            nn.Sequential(nn.Linear(256, 512), nn.GELU(), nn.Linear(512, 256), nn.BatchNorm1d(256))
            for _ in range(3)
        )
        self.head = nn.Linear(256, 100)

    def forward(self, x):
        x = self.embed(x)
        for block in self.blocks:
            x = x + block(x)
        return self.head(x)

def loss_of(model, rows=4096):
    return nn.functional.cross_entropy(model(torch.ones(rows, 64)), torch.zeros(rows).long())
"""
names = {}
exec(MODEL, names)
PARAMETERS = [each.nbytes for each in names["Net"]().parameters()]
WEIGHTS = sum(PARAMETERS)
ADAM = 2 * WEIGHTS + 4 * len(PARAMETERS)  # and a step count for each


@pytest.fixture
def run(tmp_path, capsys):
    def run(code, status=0):
        (tmp_path / "job.py").write_text(MODEL + textwrap.dedent(code))
        command = "-m", "memory", "run", "--record", "t.pickle", "job.py"
        result = python(*command, cwd=tmp_path, loaded="torch._dynamo")
        assert result.returncode == status, result.stderr
        assert not [line for line in result.stderr.splitlines() if not line.startswith("memory:")]
        assert main(["report", str(tmp_path / "t.pickle"), "--json"]) == 0
        return json.loads(capsys.readouterr().out), result.stdout

    return run


def by(holders, key):
    return {row["name"]: row["bytes"] for row in holders[f"by_{key}"]}


def test_parameters_gradients_and_adams_state_are_exact(run):
    (cpu,), _ = run("""
        def main():
            model = Net()
            optimizer = torch.optim.Adam(model.parameters())
            for _ in range(5):
                optimizer.zero_grad()
                loss_of(model, 2).backward()
                optimizer.step()
        main()
    """)
    roles = by(cpu["peak"], "role")
    assert [roles[name] for name in ("parameters", "gradients", "optimizer")] == [
        WEIGHTS,
        WEIGHTS,
        ADAM,
    ]
    assert by(cpu["peak"], "module")["head"] >= 4 * (256 + 1) * 100 * 4
    assert cpu["growth"] == []


def test_activations_agree_with_torchs_memtracker(run):
    (cpu,), _ = run("model = Net(); loss_of(model).backward()")
    tracked = python(
        "-c",
        MODEL
        + textwrap.dedent("""
            from torch.distributed._tools.mem_tracker import MemTracker
            model, tracker = Net(), MemTracker()
            tracker.track_external(model)
            with tracker:
                loss_of(model).backward()
            print(tracker.get_tracker_snapshot("peak")[torch.device("cpu")]["Activation"])
        """),
    )
    assert by(cpu["peak"], "role")["activations"] == pytest.approx(int(tracked.stdout), rel=0.02)
    modules = by(cpu["peak"], "module")
    assert modules["blocks.0.0"] == 4096 * 512 * 4 + (256 + 1) * 512 * 4


@pytest.mark.parametrize(
    "code",
    [
        "model = Net(); loss_of(model, 2).backward()",
        "model = copy.deepcopy(Net()); loss_of(model, 2).backward()",
        "model = Net().double(); model(torch.ones(2, 64).double()); "
        "loss_of(model.float(), 2).backward()",
        "model = Net(); thread = threading.Thread(target=lambda: loss_of(model, 2).backward()); "
        "thread.start(); thread.join()",
        "model = Net(); compiled = torch.compile(model, backend='aot_eager', fullgraph=True); "
        "loss_of(compiled, 2).backward()",
    ],
    ids=["no optimizer", "copied", "converted", "on a thread", "compiled"],
)
def test_other_ways_to_a_model(run, code):
    (cpu, *_), _ = run(code)
    roles = by(cpu["never_freed"], "role")
    assert (roles["parameters"], roles["gradients"]) == (WEIGHTS, WEIGHTS)
    assert by(cpu["never_freed"], "module")["blocks.2.2"] == 2 * (512 + 1) * 256 * 4


@pytest.mark.parametrize(
    "wrap",
    [
        "model = torch.compile(model, backend='eager')",
        "model = nn.DataParallel(model)",
        "dist.init_process_group('gloo', store=dist.HashStore(), rank=0, world_size=1); "
        "model = nn.parallel.DistributedDataParallel(torch.compile(model, backend='eager'))",
        "model.blocks[2] = checkpoint_wrapper(model.blocks[2])",
    ],
    ids=["compiled", "DataParallel", "compiled DDP", "checkpointed"],
)
def test_torchs_wrappers_leave_the_paths_as_they_were(run, wrap):
    (cpu, *_), _ = run(f"""
        import torch.distributed as dist
        from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper
        model = Net()
        model.scale = nn.Parameter(torch.ones(1000), requires_grad=False)
        {wrap}
        loss_of(model, 2).backward()
        loss_of(model, 2).backward()
    """)
    modules = by(cpu["never_freed"], "module")
    assert modules["blocks.2.2"] == 2 * (512 + 1) * 256 * 4
    assert modules["Net"] >= 4000


def test_gradients_are_known_at_once_after_backward(run):
    (cpu,), _ = run("model = Net(); loss_of(model, 2).backward(); os.kill(os.getpid(), 9)", -9)
    assert by(cpu["never_freed"], "role")["gradients"] == WEIGHTS


@pytest.mark.parametrize("step", [0, 2])
def test_a_kill_inside_the_optimizers_step_leaves_the_roles_known(run, step):
    code = f"""
        model = Net()
        optimizer = torch.optim.Adam(model.parameters())
        for step in range(3):
            optimizer.zero_grad()
            loss_of(model, 2 + step).backward()
            if step == {step}:
                torch.Tensor.lerp_ = lambda *args: os.kill(os.getpid(), 9)
            optimizer.step()
    """
    (cpu,), _ = run(code, -9)
    roles = by(cpu["never_freed"], "role")
    assert (roles["gradients"], roles["optimizer"]) == (WEIGHTS, ADAM)


@pytest.mark.parametrize("then", ["", "os.kill(os.getpid(), 9)", "loss_of(model, 2)"])
def test_mapped_weights_count_as_parameters(run, tmp_path, then):
    torch.save(names["Net"]().state_dict(), tmp_path / "weights.pt")
    code = f"""
        with torch.device("meta"):
            model = Net()
        model.load_state_dict(torch.load("weights.pt", mmap=True), assign=True)
        {then}
    """
    (cpu,), _ = run(code, -9 * ("kill" in then))
    assert by(cpu["peak"], "role")["parameters"] == cpu["peak"]["mapped"] == WEIGHTS
    assert cpu["peak"]["bytes"] < WEIGHTS / 10


@pytest.mark.parametrize("workers", [0, 1])
def test_batches_are_known_in_the_loop_and_in_its_workers(run, workers):
    places, _ = run(f"""
        torch.multiprocessing.set_start_method("fork")
        for batch in torch.utils.data.DataLoader(torch.ones(64, 1000), 32, num_workers={workers}):
            pass
    """)
    own = [each for each in places if each["process"] == "job.py"]
    assert sum(by(each["never_freed"], "role").get("batches", 0) for each in own) >= 32 * 4000
    assert (
        len({each["pid"] for each in places if "batches" in by(each["peak"], "role")})
        == 1 + workers
    )


def test_two_models_stay_apart_and_results_are_unchanged(run):
    code = """
        torch.manual_seed(0)
        student, teacher = Net(), Net()
        optimizer = torch.optim.SGD(student.parameters(), 0.1, momentum=0.9)
        for _ in range(3):
            x = torch.randn(8, 64)
            (loss := nn.MSELoss()(student(x), teacher(x).detach())).backward()
            optimizer.step()
        print(loss.item())
    """
    (cpu,), printed = run(code)
    assert printed == python("-c", MODEL + textwrap.dedent(code)).stdout
    assert {"head", "Net#2.head"} <= by(cpu["peak"], "module").keys()
    assert by(cpu["never_freed"], "role")["optimizer"] == WEIGHTS


def test_a_recording_in_the_program_has_roles_too(cpu, tmp_path, capsys):
    with memory.install():
        model = names["Net"]()
        optimizer = torch.optim.Adam(model.parameters())
        with memory.record(stacks=True) as trace:
            for _ in range(2):
                names["loss_of"](model, 2).backward()
                optimizer.step()
    trace.save(tmp_path / "t.pickle")
    assert main(["report", str(tmp_path / "t.pickle"), "--json", "--place", "cpu"]) == 0
    roles = by(json.loads(capsys.readouterr().out)[0]["peak"], "role")
    assert [roles[name] for name in ("parameters", "gradients", "optimizer")] == [
        WEIGHTS,
        WEIGHTS,
        ADAM,
    ]
    assert not nn.modules.module._global_parameter_registration_hooks
