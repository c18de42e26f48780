import json
import socket

import pytest
from helpers import ROOT, MiB, python

import device_contexts
import memory


@pytest.mark.parametrize(
    ("devices", "rank", "expected"), [(4, "2", "sim:2"), (1, "3", "sim:0"), (2, None, "sim:0")]
)
def test_the_local_rank_picks_the_place(monkeypatch, devices, rank, expected):
    monkeypatch.delenv("LOCAL_RANK", raising=False)
    if rank is not None:
        monkeypatch.setenv("LOCAL_RANK", rank)
    memory.init(sim_devices=devices)
    assert str(device_contexts.set_rank_place()) == str(device_contexts.get().place) == expected
    assert device_contexts.set_rank_place("cpu") is device_contexts.current_place()


@pytest.mark.parametrize(("rank", "text"), [("2", "is 2, and there are 2 sim"), ("-1", "'-1'")])
def test_a_rank_with_no_device_is_refused(sim, monkeypatch, rank, text):
    monkeypatch.setenv("LOCAL_RANK", rank)
    with pytest.raises(memory.InvalidValueError, match=text):
        device_contexts.set_rank_place()


def test_gathering_needs_a_process_group(cpu):
    with pytest.raises(memory.StateError, match="init_process_group"):
        device_contexts.gather_stats()


@pytest.mark.parametrize(("devices", "places"), [("0", ["cpu"] * 2), ("2", ["sim:0", "sim:1"])])
def test_the_example_on_two_gloo_ranks_with_a_trace_for_each(tmp_path, devices, places):
    with socket.create_server(("127.0.0.1", 0)) as server:
        port = server.getsockname()[1]
    launch = ["--nproc-per-node", 2, "--master-addr", "127.0.0.1", "--master-port", port]
    outputs = ["--record", tmp_path / "t.pickle", "--summary", tmp_path / "s.json"]
    record = ["-m", "memory", "run", *outputs, ROOT / "examples/ranks.py"]
    env = {
        "GLOO_SOCKET_IFNAME": "lo",
        "CUDA_VISIBLE_DEVICES": "",
        "DEVICE_MEMORY_SIM_DEVICES": devices,
    }
    result = python("-m", "torch.distributed.run", *launch, *record, env=env)
    assert result.returncode == 0, result.stderr
    total, fullest = result.stdout.splitlines()[-2:]  # gloo may greet first
    assert total == "sum: 3"
    assert fullest.startswith("rank 1 is the fullest of 2: 2.0")
    assert "its job uses" in fullest
    for rank, place in enumerate(places):
        path = tmp_path / f"t.rank{rank}.pickle"
        (report,) = json.loads(
            python("-m", "memory", "report", path, "--json", "--place", place).stdout
        )
        assert report["peak"]["by_tag"][0]["bytes"] == (rank + 1) * MiB
        (process,) = json.loads((tmp_path / f"s.rank{rank}.json").read_text())["processes"]
        assert process["name"] == f"ranks.py, rank {rank}"


def test_run_around_torchrun_covers_its_ranks(tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as server:
        port = server.getsockname()[1]
    launch = ["--nproc-per-node", 2, "--master-addr", "127.0.0.1", "--master-port", port]
    run = ["-m", "memory", "run", "--record", "t.pickle", "--summary", "s.json"]
    torchrun = ["-m", "torch.distributed.run", "--node-rank=0", *launch, ROOT / "examples/ranks.py"]
    env = {"GLOO_SOCKET_IFNAME": "lo", "CUDA_VISIBLE_DEVICES": ""}
    result = python(*run, *torchrun, env=env, cwd=tmp_path)
    assert result.returncode == 0, result.stderr
    names = [f"ranks.py, rank {rank}" for rank in (0, 1)]
    job = json.loads((tmp_path / "s.node0.json").read_text())
    assert sorted(each["name"] for each in job["processes"]) == [*names, "torch.distributed.run"]
    reports = json.loads(
        python("-m", "memory", "report", tmp_path / "t.node0.pickle", "--json").stdout
    )
    peaks = {each["process"]: each["peak"]["by_tag"] for each in reports}
    assert [peaks[name][0]["bytes"] for name in names] == [MiB, 2 * MiB]
