import collections
import contextlib
import os
import signal
import socket
import subprocess
import sys
import time
import uuid
from pathlib import Path

import pytest
import torch
from helpers import allocated, eventually, together

import memory
from memory.shared import election

NOBODY = 65534


@pytest.fixture
def name():
    return f"data {uuid.uuid4()}"


class Server:
    def __init__(self, *arguments):
        argv = [sys.executable, Path(__file__).with_name("once_server.py"), *arguments]
        pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
        self.process = subprocess.Popen(argv, text=True, start_new_session=True, **pipes)
        self.pid = str(self.process.pid)
        assert self.hear() == "asking", self.process.stderr.read()

    def hear(self):
        return self.process.stdout.readline().strip()

    def tell(self, line):
        print(line, file=self.process.stdin, flush=True)
        return self.hear()

    def builds(self):
        return self.hear() == "building" and self.tell("") == self.pid

    def is_waiting(self):
        """Its socket is then connected."""
        inodes = set()
        for link in Path(f"/proc/{self.pid}/fd").iterdir():
            with contextlib.suppress(OSError):
                inodes.add(os.readlink(link))
        rows = map(str.split, Path("/proc/net/unix").read_text().splitlines())
        return any(row[5] == "03" and f"socket:[{row[6]}]" in inodes for row in rows)


@pytest.fixture
def start(name):
    servers = []

    def start(*more):
        servers.append(Server(name, *more))
        return servers[-1]

    yield start
    for each in servers:
        with each.process, contextlib.suppress(ProcessLookupError):
            os.killpg(each.process.pid, signal.SIGKILL)


def test_one_builds_and_the_waiters_get_it_though_it_ends_at_once(start):
    first = start()
    assert first.hear() == "building"
    others = start(), start()
    assert eventually(lambda: all(each.is_waiting() for each in others))
    assert first.process.communicate("\n")[0].strip() == first.pid
    assert [each.hear() for each in others] == [first.pid, first.pid]


def test_it_lives_while_anyone_holds_it(start):
    first = start()
    assert first.builds()
    second = start()
    assert second.hear() == first.pid
    first.process.kill()
    first.process.wait()
    second.process.send_signal(signal.SIGSTOP)
    third = start()
    assert third.hear() == first.pid
    second.process.kill()
    second.process.wait()
    assert third.tell("del result") == "done"
    assert start().builds()


@pytest.mark.parametrize("ending", ["fail", "kill", "fork"])
def test_the_next_takes_over_from_a_builder_that_fails_or_dies(start, ending):
    first = start()
    assert first.hear() == "building"
    second = start()
    assert eventually(second.is_waiting)
    if ending != "kill":
        assert first.tell(ending) == {"fail": "", "fork": "forked"}[ending]
    first.process.kill()
    began = time.monotonic()
    assert second.builds()
    assert time.monotonic() < began + 50  # when the orphan would have ended


@pytest.mark.skipif(os.geteuid() != 0, reason="needs a second user")
def test_nothing_is_taken_from_another_user(start):
    assert start(str(NOBODY)).builds()
    assert start().builds()


@pytest.mark.skipif(os.geteuid() != 0, reason="needs a second user")
@pytest.mark.parametrize("listens", [True, False])
def test_a_socket_that_another_user_has_taken_is_passed_over(listens):
    key = f"device-memory-test-{uuid.uuid4()}"
    with socket.socket(socket.AF_UNIX) as taken:
        taken.bind(f"\0{key}-0-0")
        if listens and not os.fork():
            os.setuid(NOBODY)
            taken.listen()
            os._exit(0)
        if listens:
            os.wait()
        turn = election.take_turn(key)
    turn.close()
    assert turn.is_holder


def test_tensors_keep_their_layout_and_ties(cpu, name):
    table = torch.arange(24.0).view(4, 6)
    waves = torch.tensor([1 + 2j]).conj()
    made = collections.OrderedDict(
        table=torch.nn.Parameter(table),
        column=table[:, 2],
        more={"none": torch.ones(0, 3), "flag": torch.tensor(True), "waves": waves},
        rows=memory.SharedList("ab", "disk"),
    )
    first, second = (memory.shared_once(name, build) for build in (lambda: made, pytest.fail))
    assert (type(second), list(second["rows"])) == (collections.OrderedDict, ["a", "b"])
    for key in ("table", "column", "more"):
        torch.testing.assert_close(second[key], made[key], rtol=0, atol=0, check_stride=True)
    first["column"].zero_()
    assert (second["table"][:, 2].sum(), table[:, 2].sum()) == (0, 44)
    assert str(memory.place_of(second["table"])) == "shared"
    del first, second
    assert allocated("shared") == 0


def test_what_is_shared_already_is_not_copied(cpu, name):
    made = memory.empty("shared", 1000)[10:]
    assert memory.shared_once(name, lambda: made).data_ptr() == made.data_ptr()


def test_threads_build_once_and_no_descriptor_stays(cpu, name):
    calls = []

    def build():
        calls.append(time.sleep(0.1))
        return torch.ones(3)

    def manifests():
        links = [each for each in Path("/proc/self/fd").iterdir() if each.exists()]
        return sum("memory-once" in os.readlink(each) for each in links)

    results = together(*[lambda: memory.shared_once(name, build)] * 4)
    assert (len(calls), len({each.data_ptr() for each in results}), manifests()) == (1, 1, 1)
    results.clear()
    assert manifests() == 0


def test_bad_input_is_named_and_the_name_stays_free(cpu, name):
    loop = {}
    loop["a"] = loop
    for build, why in [
        (lambda: {"a": {"step": 3}}, r"build\(\)\['a'\]\['step'\] is of type int"),
        (lambda: {"a": torch.ones(2).to_sparse()}, "dense CPU tensors"),
        (lambda: memory.SharedList([1], "cpu"), "put it on 'shared'"),
        (lambda: memory.shared_once(name, dict), "its own build"),
        (lambda: loop, "nest over 32"),
        (None, "callable, got None"),
    ]:
        with pytest.raises(memory.Error, match=why):
            memory.shared_once(name, build)
    assert memory.shared_once(name, dict) == {}
    assert memory.shared_once(name, lambda: torch.empty(0, 3)).shape == (0, 3)
    with pytest.raises(TypeError, match="string, got 3"):
        memory.shared_once(3, dict)
