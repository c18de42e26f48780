"""The place `shared`: who holds a block, and what is left when they have gone."""

import gc
import mmap
import multiprocessing
import os
import pickle
import subprocess
import time
from multiprocessing.reduction import ForkingPickler

import numpy as np
import peers
import pytest
import torch
from helpers import (
    KiB,
    MiB,
    allocated,
    child,
    eventually,
    filled,
    in_own_mounts,
    pattern,
    read,
    reserved,
    shared_files,
    unsanitized,
)

import device_contexts
import memory

METHODS = ["fork", "spawn", "forkserver"]
DATA = pattern(3 * MiB)


@pytest.fixture(autouse=True)
def _initialized():
    memory.init()
    gc.collect()
    memory.release("shared")


@pytest.fixture
def peer():
    started = []

    def start(kept=None, method="fork"):
        started.append(peers.Peer(method, kept))
        return started[-1]

    yield start
    for each in started:
        each.kill()


def churn(nbytes=None):
    """Overwrites whatever the pool takes to be free, and then gives its pages back."""
    blocks = [filled("shared", b"\xee" * (nbytes or len(DATA))) for _ in range(3)]
    del blocks
    memory.release("shared")


FORMS = {
    "allocation": lambda block: block,
    "view": lambda block: block.view(),
    "tensor": lambda block: block.tensor(torch.uint8),
    "imported tensor": lambda block: torch.from_dlpack(block),
    "tensor of an array": lambda block: torch.from_numpy(np.frombuffer(block.view(), np.uint8)),
}


@pytest.mark.parametrize("form", FORMS)
def test_it_goes_by_reference_and_is_held_until_the_receiver_drops_it(peer, form):
    other, block = peer(), filled("shared", DATA)
    other(peers.keep, FORMS[form](block))
    other(peers.overwrite, 7)
    assert read(block) == b"\7" * len(DATA)
    memory.copy(block, DATA)
    del block
    churn()
    assert other(peers.read_all) == [DATA]
    assert allocated("shared") == len(DATA)
    other(peers.drop)
    assert allocated("shared") == 0


@pytest.mark.parametrize("method", METHODS)
def test_a_process_gets_its_arguments_by_reference_with_no_init(peer, method):
    buffer, block = memory.Buffer("shared", 100, tag="kv"), filled("shared", bytes(64))
    other = peer([buffer, block.view(8, 8), block.tensor(torch.uint8)[32::2]], method=method)
    other(peers.overwrite, 1)
    assert read(buffer) == b"\1" * 100
    assert read(block) == bytes(8) + b"\1" * 8 + bytes(16) + b"\1\0" * 16
    other(peers.give), other(peers.give)
    back = other(peers.give)
    assert (type(back), back.ptr, back.nbytes) == (memory.Buffer, buffer.ptr, 100)


def _doubled(tensor):
    memory.init()
    result = memory.alloc("shared", tensor.nbytes).tensor(tensor.dtype)
    return torch.mul(tensor, 2, out=result)


def test_pool_workers_that_end_after_one_task_are_heard_out():
    tensors = [memory.alloc("shared", 4 * KiB).tensor(torch.int32).fill_(i) for i in range(8)]
    with multiprocessing.get_context("fork").Pool(2, maxtasksperchild=1) as pool:
        results = pool.map_async(_doubled, tensors, chunksize=1).get(60)
    assert [each.unique().tolist() for each in results] == [[2 * i] for i in range(8)]
    assert {str(memory.place_of(each)) for each in results} == {"shared"}


def test_a_child_that_sends_and_returns_waits_for_a_late_reader():
    context = multiprocessing.get_context("fork")
    queue = context.Queue()
    process = context.Process(target=lambda: queue.put(filled("shared", DATA)))
    process.start()
    time.sleep(0.5)
    assert read(queue.get(timeout=60)) == DATA
    process.join(3)
    assert process.exitcode == 0


def test_plain_pickle_goes_by_value_and_other_memory_goes_as_before():
    buffer = memory.Buffer("shared", 16)
    tensor = buffer.tensor(torch.uint8).zero_()
    copies = pickle.loads(pickle.dumps((buffer, tensor)))
    tensor.fill_(1)
    assert (read(copies[0]), str(copies[0].place), copies[1].sum()) == (bytes(16), "shared", 0)
    private = memory.Buffer("cpu", 8)
    assert ForkingPickler.loads(ForkingPickler.dumps(private)).ptr != private.ptr
    with pytest.raises(memory.InvalidTypeError, match="cannot be pickled"):
        ForkingPickler.dumps(memory.alloc("cpu", 8))
    ordinary = torch.zeros(4)
    ForkingPickler.loads(ForkingPickler.dumps(ordinary)).add_(1)
    assert ordinary.is_shared() and ordinary.sum() == 4


def test_empty_handles_travel():
    sent = memory.alloc("shared", 0), memory.Buffer("shared"), memory.alloc("shared", 8).view(8)
    got = ForkingPickler.loads(ForkingPickler.dumps(sent))
    assert [(type(each), each.nbytes, each.place) for each in got] == [
        (type(each), 0, each.place) for each in sent
    ]


def test_torch_may_be_imported_after_the_place_is_used():
    child("""
        import memory, sys
        from multiprocessing.reduction import ForkingPickler
        memory.init()
        block = memory.alloc("shared", 64)
        assert "torch" not in sys.modules
        import torch
        tensor = torch.frombuffer(block.view(), dtype=torch.uint8)
        assert ForkingPickler.loads(ForkingPickler.dumps(tensor)).data_ptr() == block.ptr
    """)


def test_a_receiver_sends_it_on_and_dies(peer):
    first, second = peer(), peer()
    first(peers.keep, filled("shared", DATA))
    second(_load, first(peers.message))
    first.kill()
    churn()
    assert second(peers.read_all) == [DATA]
    second.kill()
    assert allocated("shared") == 0


def _load(kept, message):
    kept.append(pickle.loads(message))


def test_an_unread_message_holds_its_block_and_is_read_once():
    message = bytes(ForkingPickler.dumps(filled("shared", DATA)))
    churn()
    assert read(pickle.loads(message)) == DATA
    assert allocated("shared") == 0
    successor = filled("shared", bytes(len(DATA)))
    with pytest.raises(memory.StateError, match="read before"):
        pickle.loads(message)
    assert allocated("shared") == successor.nbytes


def test_an_unread_message_ends_with_its_sender(peer):
    other = peer()
    other(peers.keep, filled("shared", DATA))
    message = other(peers.message)
    churn()
    assert allocated("shared") == len(DATA)
    other.kill()
    assert allocated("shared") == 0
    with pytest.raises(memory.StateError, match=f"{other.process.pid}.*ended before"):
        pickle.loads(message)


def test_a_block_outlives_its_killed_owner_and_the_owners_cache_does_not(peer):
    before, other = sum(shared_files()), peer()
    other(peers.make, 32 * MiB, 4 * MiB, 4 * MiB)
    third, second = other(peers.give), other(peers.give)
    assert allocated("shared") == 8 * MiB
    assert sum(shared_files()) > before + 40 * MiB
    other.kill()
    assert eventually(lambda: sum(shared_files()) < before + 9 * MiB)
    del second
    assert eventually(lambda: sum(shared_files()) < before + 5 * MiB)
    heir = peer(method="spawn")
    heir(peers.keep, third)
    del third
    assert eventually(lambda: sum(shared_files()) <= before)
    assert heir(peers.read_all) == [b"\3" * 4 * MiB]


@pytest.mark.parametrize("debug", [False, True])
def test_a_forked_child_holds_what_it_inherits_and_allocates_apart(peer, debug):
    memory.shutdown()
    memory.init(debug=debug)
    held = [filled("shared", DATA)]
    filled("shared", DATA)  # a cache for the child to leave alone
    other = peer(held)
    held.clear()
    mine = filled("shared", DATA)
    other(peers.make, len(DATA))
    churn()
    assert other(peers.read_all) == [DATA, b"\1" * len(DATA)]
    assert other(_counted) == 2 * len(DATA)
    other(peers.drop)
    assert (other(_counted), read(mine)) == (0, DATA)
    if debug:
        memory.check()


def _counted(kept):
    return allocated("shared")


def test_a_grandchild_holds_a_received_block_after_the_receiver_is_killed(peer):
    other = peer()
    other(peers.keep, filled("shared", DATA))
    grandchild = other(_fork_and_wait)
    other.kill()
    assert allocated("shared") == len(DATA)
    os.kill(grandchild, 9)
    assert eventually(lambda: allocated("shared") == 0)


def _fork_and_wait(kept):
    if pid := os.fork():
        return pid
    time.sleep(120)
    os._exit(0)


def test_a_fork_with_no_descriptor_to_spare_still_holds():
    child("""
        import os, resource, memory
        from helpers import allocated, filled, read
        memory.init()
        block, (wait, go) = filled("shared", b"a" * 4096), os.pipe()
        soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
        resource.setrlimit(resource.RLIMIT_NOFILE, (3, hard))
        pid = os.fork()
        resource.setrlimit(resource.RLIMIT_NOFILE, (soft, hard))
        if not pid:
            os.read(wait, 1)
            intact = read(block) == b"a" * 4096
            del block
            os._exit(not intact)
        del block
        filled("shared", b"b" * 4096)
        os.write(go, b".")
        assert os.waitpid(pid, 0)[1] == 0 and allocated("shared") == 0
    """)


def test_limits_and_tags_cover_what_others_hold_and_never_refuse_a_message(peer):
    other = peer()
    memory.set_limit("shared", 4 * MiB)
    with memory.record() as trace:
        other(peers.keep, filled("shared", DATA, tag="sent"))
    assert "shared" in str(trace.snapshot())
    assert memory.tag_stats("shared")["sent"].current == len(DATA)
    with pytest.raises(memory.OutOfMemoryError) as refusal:
        memory.alloc("shared", len(DATA))
    assert refusal.value.cause == "limit"
    other(peers.drop)
    mine = memory.alloc("shared", len(DATA))
    other(peers.make, 8 * MiB)
    assert other(peers.give).nbytes + mine.nbytes > memory.get_limit("shared")


def test_an_idle_sender_gives_its_cache_back(peer):
    memory.shutdown()
    memory.init(idle_seconds=0.2)
    before, other = sum(shared_files()), peer()
    other(peers.keep, memory.alloc("shared", 32 * MiB))
    other.kill()
    assert eventually(lambda: sum(shared_files()) < before + MiB)
    assert reserved("shared") == 0


def test_descriptors_and_mappings_do_not_grow_with_the_blocks(peer):
    other = peer(method="spawn")
    other(peers.keep, *(filled("shared", i.to_bytes(4)) for i in range(5000)))
    with open(f"/proc/{other.process.pid}/maps") as maps:
        assert maps.read().count("memfd:device-memory") < 12
    assert len(shared_files(other.process.pid)) == 1
    churn(4)
    assert other(peers.read_all) == [i.to_bytes(4) for i in range(5000)]
    other(peers.drop)
    assert eventually(lambda: allocated("shared") == 0)  # the housekeeper may be halfway through


def test_a_paused_stream_keeps_a_received_block_from_its_owner(peer):
    memory.shutdown()
    memory.init(sim_devices=1)
    other, stream = peer(), device_contexts.get("sim:0").new_stream()
    other(peers.make, MiB)
    target = memory.alloc("sim:0", MiB, stream=stream)
    stream.pause()
    memory.copy(target, other(peers.give), stream=stream)
    assert other(_counted) == MiB
    stream.resume()
    stream.synchronize()
    memory.release()
    assert (read(target), other(_counted)) == (b"\1" * MiB, 0)


def test_a_buffer_that_grows_leaves_the_receiver_its_bytes(peer):
    other, buffer = peer(), memory.Buffer("shared", len(DATA))
    memory.copy(buffer, DATA)
    other(peers.keep, buffer)
    buffer.resize(64 * MiB)
    churn()
    assert other(peers.read_all) == [DATA]
    with pytest.raises(memory.UnsupportedError, match="max_nbytes"):
        memory.Buffer("shared", max_nbytes=MiB)


@pytest.mark.parametrize("nbytes", [1 << 42, 1 << 62])
def test_more_than_the_machine_has_is_refused(nbytes):
    with pytest.raises(memory.OutOfMemoryError, match="shared out of memory"):
        memory.alloc("shared", nbytes)
    assert (allocated("shared"), read(filled("shared", DATA))) == (0, DATA)


@pytest.mark.parametrize(("file_cache", "fits"), [(0, False), (900 * MiB, True)])
def test_a_full_container_refuses_unless_it_is_full_of_files(file_cache, fits):
    files = {
        "max": 1024 * MiB,
        "current": 1000 * MiB,
        "swap.max": 0,
        "stat": f"'anon 1\ninactive_file 0\nactive_file {file_cache}'",
    }
    setup = "mount -t tmpfs none /sys/fs/cgroup"
    setup += "".join(f"; echo {text} > /sys/fs/cgroup/memory.{key}" for key, text in files.items())
    code = """
        import memory
        memory.init()
        memory.alloc("shared", 1 << 20)
        try:
            print(memory.alloc("shared", 64 << 20).place)
        except memory.OutOfMemoryError as error:
            print(error.cause)
    """
    assert in_own_mounts(setup, code) == ("shared" if fits else "device")


def test_a_program_that_closes_our_descriptor_keeps_the_file_that_takes_its_number(tmp_path):
    child(f"""
        import os, time, memory
        from helpers import filled, read
        memory.init()
        dropped, kept = memory.alloc("shared", 4 << 20), filled("shared", b"a" * 4096)
        os.closerange(3, 50)
        with open({str(tmp_path / "mine")!r}, "w+b") as file:
            file.write(b"x" * (8 << 20))
            file.flush()
            del dropped
            memory.release("shared")
            file.seek(0)
            assert b"\\0" not in file.read()
        assert read(kept) == b"a" * 4096
    """)


@pytest.mark.skipif(os.geteuid() != 0, reason="becomes another user")
def test_another_user_cannot_get_at_it():
    child("""
        import os, pickle, memory, psutil
        from multiprocessing.reduction import ForkingPickler
        from memory.shared import reductions
        memory.init()
        wait, go = os.pipe()
        if not (pid := os.fork()):
            os.setuid(65534)
            try:
                pickle.loads(os.read(wait, 4096))
            except memory.StateError as error:
                os._exit("Permission denied" not in str(error))
            os._exit(2)
        block = memory.alloc("shared", 4096)
        os.write(go, ForkingPickler.dumps(block))
        assert os.waitpid(pid, 0)[1] == 0
        links = [f"/proc/self/fd/{each}" for each in os.listdir("/proc/self/fd")]
        (ours,) = [each for each in links if "memfd" in os.path.realpath(each)]
        assert os.stat(ours).st_mode & 0o777 == 0o600
    """)


@pytest.mark.skipif(os.geteuid() != 0, reason="becomes another user")
def test_a_job_that_has_dropped_its_privileges_shares_with_itself():
    child("""
        import multiprocessing.connection, multiprocessing.popen_fork, os, hmac, memory, peers
        from multiprocessing import resource_sharer
        from helpers import filled
        from memory.shared import reductions
        memory.init()
        os.setuid(65534)
        other = peers.Peer("fork")
        other(peers.keep, filled("shared", b"abc"))
        assert other(peers.read_all) == [b"abc"]
    """)


def test_a_message_that_is_read_again_takes_no_other_messages_hold():
    block = filled("shared", DATA)
    messages = [bytes(ForkingPickler.dumps(block)) for _ in range(2000)]
    del block
    for message in messages:
        assert pickle.loads(message).nbytes == len(DATA)
        with pytest.raises(memory.StateError, match="read before"):
            pickle.loads(message)
    assert allocated("shared") == 0


def _close_descriptors_and_read(kept, wait):
    """In a fork, which gives what it reads as its status."""
    if pid := os.fork():
        return pid
    os.dup2(wait, 0)
    os.closerange(3, 65536)
    os.read(0, 1)
    os._exit(read(kept[0]) != DATA)


@pytest.mark.parametrize("owner", ["this process", "another"])
def test_a_fork_that_closes_its_descriptors_stays_a_holder_until_it_ends(peer, owner):
    other, (wait, go) = peer(), os.pipe()
    if owner == "another":
        other(peers.make, len(DATA))
    kept = [other(peers.give) if owner == "another" else memory.alloc("shared", len(DATA))]
    memory.copy(kept[0], DATA)
    pid = _close_descriptors_and_read(kept, wait)
    time.sleep(0.2)
    kept.clear()
    held = lambda: other(_counted) if owner == "another" else allocated("shared")  # noqa: E731
    churn()
    assert held() == len(DATA)
    os.write(go, b".")
    assert os.waitpid(pid, 0)[1] == 0
    assert eventually(lambda: held() == 0)


def test_an_owner_that_closes_its_descriptors_keeps_its_blocks_and_can_free_their_pages():
    child("""
        import os, time, memory, peers
        from helpers import MiB, filled, read, shared_files, status
        memory.init()
        other = peers.Peer("fork")
        other(peers.keep, filled("shared", b"a"))
        mine, dropped = filled("shared", b"b" * MiB), filled("shared", bytes(32 * MiB))
        (ours,) = [fd for fd in range(3, 50) if "memfd" in os.path.realpath(f"/proc/self/fd/{fd}")]
        os.close(ours)
        time.sleep(0.2)
        del dropped
        memory.release("shared")
        assert read(mine) == b"b" * MiB and sum(shared_files(other.process.pid)) < 4 * MiB
    """)


REFUSES_HOLES = """
#include <errno.h>
#include <sys/syscall.h>
#include <unistd.h>
int fallocate(int fd, int mode, off_t at, off_t size) {
  return mode ? (errno = EOPNOTSUPP, -1) : syscall(SYS_fallocate, fd, mode, at, size);
}
int fallocate64(int fd, int mode, off_t at, off_t size) { return fallocate(fd, mode, at, size); }
int madvise(void* at, size_t size, int advice) {
  return advice == REFUSED ? (errno = ENOSYS, -1) : syscall(SYS_madvise, at, size, advice);
}
"""


@unsanitized
@pytest.mark.parametrize(("refused_advice", "left"), [(-1, 0), (mmap.MADV_REMOVE, 64)])
def test_pages_that_the_system_keeps_still_count(tmp_path, refused_advice, left):
    """gVisor punches no holes."""
    (tmp_path / "hook.c").write_text(REFUSES_HOLES)
    command = ["cc", f"-DREFUSED={refused_advice}", "-shared", "-fPIC", "hook.c", "-o", "hook.so"]
    subprocess.run(command, cwd=tmp_path, check=True)
    code = """
        import memory
        from helpers import MiB, reserved, shared_files
        memory.init()
        kept = memory.alloc("shared", 4096)
        memory.alloc("shared", 64 * MiB)
        figures = memory.release("shared"), reserved("shared"), sum(shared_files())
        memory.alloc("shared", 64 * MiB)
        print(*(each // MiB for each in (*figures, reserved("shared"))))
    """
    printed = child(code, env={"LD_PRELOAD": str(tmp_path / "hook.so")})
    assert printed == f"{64 - left} {left} {left} 64"


def test_a_handle_may_be_freed_as_soon_as_it_is_on_a_queue():
    queue = multiprocessing.Queue()
    queue.put(bytes(MiB))  # which keeps the queue's thread busy
    with filled("shared", DATA) as block, memory.Buffer("shared", 5) as buffer:
        queue.put({"block": block, "buffer": buffer})
    with pytest.raises(memory.FreedError):
        block.view()
    churn()
    queue.get(timeout=60)
    got = queue.get(timeout=60)
    assert (read(got["block"]), type(got["buffer"])) == (DATA, memory.Buffer)
    del got
    assert eventually(lambda: allocated("shared") == 0)


def _add_the_first_to_the_second(kept):
    try:
        kept[1].add_(kept[0])
    except RuntimeError as error:
        return str(error)


def test_tensors_that_arrive_apart_are_aliases_where_they_overlap(peer):
    other, block = peer(), memory.alloc("shared", 400)
    for offset in (4, 0):
        other(peers.keep, block.tensor(torch.int32, 50, offset))
    assert "single memory location" in other(_add_the_first_to_the_second)
