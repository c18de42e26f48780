"""What is particular to the place `disk`. The fixture `place` covers the rest."""

import contextlib
import copy
import multiprocessing
import os
import signal
import stat
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from helpers import MiB, allocated, child, eventually, filled, in_own_mounts, pattern, read

import memory


@pytest.fixture
def folder(tmp_path):
    memory.init(disk_dir=tmp_path, sim_devices=1)
    return tmp_path


def files_in(folder, pid="self"):
    found = []
    for link in Path(f"/proc/{pid}/fd").iterdir():
        with contextlib.suppress(OSError):
            if os.readlink(link).startswith(f"{folder}/"):
                found.append(link.stat())
    return found


def test_space_is_reserved_in_a_private_file_with_no_name(folder):
    block = memory.alloc("disk", 20 * MiB)
    (file,) = files_in(folder)
    assert (os.listdir(folder), file.st_nlink, stat.S_IMODE(file.st_mode)) == ([], 0, 0o600)
    assert 20 * MiB <= file.st_blocks * 512 <= 28 * MiB
    assert str(folder) in memory.device_info("disk").name
    del block
    assert memory.release("disk") >= 20 * MiB
    assert eventually(lambda: not files_in(folder))


def test_a_kill_leaves_nothing(tmp_path):
    code = "import memory; memory.init(); held = memory.alloc('disk', 1 << 24); input('\\n')"
    env = os.environ | {"DEVICE_MEMORY_DISK_DIR": str(tmp_path)}
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([sys.executable, "-c", code], env=env, **pipes) as process:
        process.stdout.readline()
        assert files_in(tmp_path, process.pid)
        process.send_signal(signal.SIGKILL)
    assert os.listdir(tmp_path) == []


def test_it_takes_nothing_of_the_jobs_limit(tmp_path):
    code = f"""
        import memory
        memory.init(disk_dir={str(tmp_path)!r}, job_limit="100MiB")
        before = memory.job_stats()
        block = memory.alloc("disk", 200 << 20)
        memoryview(block.view())[::4096] = bytes([1]) * (200 << 8)
        after = memory.job_stats()
        print(after.used - before.used < 16 << 20, after.processes[0].allocated)
        del block
        print(memory.headroom("cpu") < 100 << 20 < memory.headroom("disk"))
    """
    assert child(code) == "True 0\nTrue"


def test_a_model_and_its_optimizer_train_there_as_in_ram(folder):
    def step(model, optimizer):
        optimizer.zero_grad()
        model(torch.ones(3, 64)).square().sum().backward()
        optimizer.step()

    models = [model := torch.nn.Linear(64, 64), copy.deepcopy(model)]
    optimizers = [torch.optim.Adam(each.parameters()) for each in models]
    for number in range(3):
        list(map(step, models, optimizers))
        if number == 0:
            held = memory.move(model, "disk"), memory.move(optimizers[0], "disk", tag="adam")
    assert torch.equal(model.weight, models[1].weight)
    moved = model.weight, optimizers[0].state[model.weight]["exp_avg"]
    assert [str(memory.place_of(each)) for each in moved] == ["disk", "disk"]
    assert memory.tag_stats("disk")["adam"].current == held[1].nbytes > 0


@pytest.mark.parametrize("place", ["cpu", "sim:0"])
def test_a_buffer_parks_there(folder, place):
    buffer = memory.Buffer(place, 3 * MiB, max_nbytes=4 * MiB)
    memory.copy(buffer, data := pattern(3 * MiB))
    buffer.sleep(to="disk")
    assert (allocated(place), allocated("disk")) == (0, 3 * MiB)
    buffer.wake()
    assert (read(buffer) == data, allocated("disk")) == (True, 0)


def add_one(tensor, empty, answers):
    tensor += 1
    answers.put(str(empty.place))


@pytest.mark.parametrize("way", ["fork", "forkserver"])
def test_another_process_writes_the_same_pages(folder, way):
    tensor, context = memory.empty("disk", 1000).zero_(), multiprocessing.get_context(way)
    answers = context.SimpleQueue()
    process = context.Process(target=add_one, args=(tensor, memory.alloc("disk", 0), answers))
    process.start()
    process.join()
    assert (process.exitcode, tensor.sum(), answers.get()) == (0, 1000, "disk")


def test_a_received_block_counts_on_disk(folder):
    near, far = multiprocessing.Pipe()

    def make():
        far.send(filled("disk", b"abc"))
        far.recv()

    (process := multiprocessing.Process(target=make)).start()
    block = near.recv()
    near.send(None)
    process.join()
    assert (str(block.place), read(block), allocated("disk")) == ("disk", b"abc", 3)


def test_more_than_the_disk_has_is_refused_with_the_folders_name(folder):
    with pytest.raises(memory.OutOfMemoryError, match=str(folder)):
        memory.alloc("disk", 2 * memory.usage("disk").total)
    disk = os.statvfs(folder)
    assert memory.usage("disk").free < disk.f_bavail * disk.f_frsize


@pytest.mark.parametrize("option", ["disk_dir", "spill"])
@pytest.mark.parametrize(
    ("value", "why"),
    [
        ("/dev/shm", "'/dev/shm': it is in RAM"),
        ("/no/such", "'/no/such'.*No such file"),
        (__file__, "Not a directory"),
        ("", "must be a folder's path, got ''"),
        (3, "must be a folder's path, got 3"),
    ],
)
def test_a_folder_that_will_not_do_is_refused_and_nothing_changes(option, value, why):
    for is_initialized in (False, True):
        with pytest.raises((ValueError, TypeError), match=f"{option} .*{why}"):
            memory.init(**{option: value})
        assert memory.is_initialized() is is_initialized
        memory.init()
    assert memory.alloc("disk", 1).nbytes == 1


def test_the_folder_can_change_until_the_place_is_in_use(folder):
    memory.stats("disk"), memory.device_info("disk")
    (other := folder / "other").mkdir()
    memory.init(disk_dir=other)
    block = memory.alloc("disk", 1)
    assert files_in(other) and memory.device_info(block.place).name.endswith("other")
    with pytest.raises(memory.StateError, match="in use"):
        memory.init(disk_dir=folder)


def test_the_default_folder_is_one_that_is_no_ram():
    code = """
        import memory
        memory.init()
        try:
            print(memory.device_info("disk").name.split()[-1], memory.alloc("disk", 1).nbytes)
        except memory.BackendError as error:
            print("disk_dir" in str(error), str(error).count("in RAM"))
    """
    assert child(code, env={"TMPDIR": "/dev/shm"}) == "/var/tmp 1"
    setup = "mount -t tmpfs none /var/tmp; mount -t tmpfs none /tmp; unset TMPDIR"
    if not sys.prefix.startswith("/tmp"):  # which that would hide
        assert in_own_mounts(setup, code) == "True 2"
