"""The pool hands out clean pages, and reserves addresses in proportion to their use."""

import os
import textwrap

import pytest
from helpers import KiB, MiB, child, in_own_mounts, unsanitized

pytestmark = unsanitized
START = """
    import ctypes, mmap, os, resource, numpy as np, memory
    from helpers import KiB, MiB, mapping_flags, reserved, status
    libc = ctypes.CDLL(None)
    def call(name, *args):
        return getattr(libc, name)(*map(ctypes.c_size_t, args))
"""
CHANGES = {
    "read-only": '"mprotect", start, size, mmap.PROT_READ',
    "not forked": '"madvise", start, size, mmap.MADV_DONTFORK',
    "wiped": '"madvise", start, size, 18',
    "not dumped": '"madvise", start, size, mmap.MADV_DONTDUMP',
    "locked": '"mlock", start, min(size, 64 * KiB)',
}
MAKERS = {
    "array": "np.ones(nbytes, np.uint8)",
    "handle": "np.asarray(memory.alloc('cpu', nbytes).view())",
    "shared": "np.asarray(memory.alloc('shared', nbytes).view())",
}


def program(code):
    return textwrap.dedent(START) + textwrap.dedent(code)


@pytest.mark.parametrize("nbytes", [20 * KiB, MiB, 64 * MiB])
@pytest.mark.parametrize("make", MAKERS)
def test_what_a_user_did_to_a_blocks_pages_does_not_reach_the_next(make, nbytes):
    changes = [
        each
        for name, each in CHANGES.items()
        if make != "shared" or name[0] in "rl" or "fork" in name
    ]
    code = f"""
        memory.init(), memory.install(torch=False)
        nbytes = {nbytes}
        for change in {changes!r}:
            first = {MAKERS[make]}
            start = first.ctypes.data + -first.ctypes.data % 4096
            size = (first.ctypes.data + nbytes - start) // 4096 * 4096
            clean = mapping_flags(start)
            assert call(*eval(change)) == 0 and mapping_flags(start) != clean
            del first
            second = {MAKERS[make]}
            assert abs(second.ctypes.data - start) < 8 * KiB
            assert mapping_flags(start) == clean, change
            del second
    """
    child(program(code))


def test_that_holds_for_what_an_array_gives_up_as_it_shrinks_and_not_for_a_neighbour():
    code = """
        memory.init(), memory.install(torch=False)
        array = np.ones(8 * MiB, np.uint8)
        start = array.ctypes.data + -array.ctypes.data % 4096
        assert call("madvise", start, 7 * MiB, mmap.MADV_DONTFORK) == 0
        array.resize(2 * MiB + 100, refcheck=False)
        np.ones(5 * MiB, np.uint8)
        last = array.ctypes.data + array.size - 1
        print("dc" in mapping_flags(last), "dc" in mapping_flags(last + 4096))
    """
    assert child(program(code)) == "True False"


@pytest.mark.parametrize("place", ["cpu", "shared"])
def test_addresses_follow_use_up_and_down(place):
    code = f"""
        memory.init()
        memory.alloc({place!r}, 1)
        before = status("VmSize")
        held = [memory.alloc({place!r}, n) for n in (10, 1000, 10**5, 10**6, 10**7)]
        small = status("VmSize") - before
        held += [memory.alloc({place!r}, 4 * MiB) for _ in range(100)]
        print(small // MiB, (status("VmSize") - before) // MiB)
    """
    small, large = map(int, child(program(code), env={"MALLOC_ARENA_MAX": "1"}).split())
    most = (24, 500) if place == "cpu" else (64, 900)
    assert small < most[0] and large < most[1], (small, large)


def test_idle_addresses_go_back_beside_a_block_that_lives_on():
    code = """
        from helpers import eventually
        memory.init(idle_seconds=0.2)
        before = status("VmSize")
        kept = [memory.alloc("cpu", 4 * MiB) for _ in range(250)][100]
        print(eventually(lambda: status("VmSize") - before < 64 * MiB, 10))
    """
    assert child(program(code)) == "True"


def test_an_address_limit_that_is_set_later_has_room_for_the_program():
    code = """
        before = status("VmSize")
        memory.init(), memory.install(torch=False)
        held = [np.ones(n, np.uint8) for n in (10, 10**4, 50 * MiB)]
        held[2].resize(100 * MiB, refcheck=False)
        resource.setrlimit(resource.RLIMIT_AS, (before + 350 * MiB,) * 2)
        print(len(bytearray(50 * MiB)) // MiB)
    """
    assert child(program(code)) == "50"


@pytest.mark.skipif(os.geteuid() != 0, reason="locks more than a user may")
@pytest.mark.parametrize("when", ["first", "last"])
def test_mlockall_makes_little_more_resident_than_is_used_and_keeps_its_locks(when):
    code = f"""
        before = status("VmSize")
        memory.init(), memory.install(torch=False)
        assert {when!r} != "first" or call("mlockall", 3) == 0
        held = [np.ones(n) for n in (10, 1000, 10**5, 10**6)]
        held.append(memory.Buffer("cpu", MiB, max_nbytes=2048 * MiB))
        assert {when!r} != "last" or call("mlockall", 3) == 0
        held[3] = None
        again = np.ones(10**6)
        print(status("VmRSS") < before + 48 * MiB, "lo" in mapping_flags(again.ctypes.data + MiB))
    """
    assert child(program(code), env={"OPENBLAS_NUM_THREADS": "1"}) == "True True"


@pytest.mark.skipif(not os.path.exists("/sys/kernel/mm/transparent_hugepage"), reason="has none")
@pytest.mark.parametrize("chosen_by", ["the option", "the system"])
def test_holes_stay_holes_where_every_page_is_to_be_huge(tmp_path, chosen_by):
    """The flag `nh` keeps khugepaged from filling them. A block that fills them loses it again."""
    code = f"""
        memory.init(huge_pages={"always" if chosen_by == "the option" else "auto"!r})
        blocks = [memory.alloc("cpu", 1536 * KiB) for _ in range(40)]
        holes, kept = [each.ptr + MiB for each in blocks[1:-1:2]], blocks[::2]
        del blocks
        memory.release("cpu")
        print({{"nh" in mapping_flags(each) for each in holes}})
        del kept
        large = memory.alloc("cpu", 24 * MiB)
        print("nh" in mapping_flags(large.ptr + 12 * MiB))
    """
    (tmp_path / "enabled").write_text("[always] madvise never\n")
    setup = f"mount --bind {tmp_path}/enabled /sys/kernel/mm/transparent_hugepage/enabled"
    printed = (
        in_own_mounts(setup, program(code)) if chosen_by == "the system" else child(program(code))
    )
    assert printed.split() == ["{True}", "False"]


@pytest.mark.parametrize("use", ["memory.install(torch=False)", "memory.alloc('shared', MiB)"])
def test_tables_that_were_shut_down_leave_little_behind(use):
    code = f"""
        for cycle in range(450):
            memory.init()
            {use}
            memory.shutdown()
            if cycle == 49:
                before = status("VmRSS")
        print((status("VmRSS") - before) // 400)
    """
    assert int(child(program(code))) < 32 * KiB
