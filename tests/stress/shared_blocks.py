"""Processes allocate, send, forward, drop, fork and are killed at random, and check every block."""

import argparse
import contextlib
import os
import pickle
import random
import signal
import socket
import sys
import threading
import time
import traceback
from multiprocessing.reduction import ForkingPickler

import numpy as np
from helpers import allocated, eventually, shared_files

import memory

PROCESSES = 4
PLACES = ("shared", "shared", "disk")


def words(block):
    return np.frombuffer(block.view(), np.uint64)


def check(block, value):
    found = words(block)
    if not (found[::61] == value).all() or found[-1] != value:
        raise AssertionError(f"{block} of value {value} was overwritten")


def step(rng, held, inbox, outboxes, note_sent=len):
    choice = rng.random()
    if choice < 0.25 or not held:
        block = memory.alloc(rng.choice(PLACES), 8 * int(2 ** rng.uniform(0, 19)))
        words(block)[:] = value = rng.getrandbits(63) + 1
        held.append((block, value))
    elif choice < 0.45:
        note_sent(message := bytes(ForkingPickler.dumps(rng.choice(held))))
        try:
            rng.choice(outboxes).send(message, socket.MSG_DONTWAIT)
        except BlockingIOError:
            pickle.loads(message)
    elif choice < 0.7:
        try:
            held.append(pickle.loads(inbox.recv(4096, socket.MSG_DONTWAIT)))
            check(*held[-1])
        except BlockingIOError:
            pass
        except memory.StateError as error:
            if "ended before" not in str(error):
                raise
    elif choice < 0.701:
        memory.release(rng.choice(PLACES))
    if choice > 0.75 or len(held) > 30:
        check(*held.pop(rng.randrange(len(held))))


def fail():
    traceback.print_exc()
    os.killpg(0, signal.SIGTERM)


def work(seed, inbox, outboxes, counts, forks=False):
    rng, held = random.Random(seed), []
    try:
        while True:
            step(rng, held, inbox, outboxes)
            counts[0] += 1
            if forks and rng.random() < 0.002 and not os.fork():
                time.sleep(0.03)  # while the parent drops these, or is killed
                for pair in held:
                    check(*pair)
                os._exit(0)
    except BaseException:
        fail()


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seconds", type=float, default=15)
    parser.add_argument("--seed", type=int, default=0)
    arguments = parser.parse_args()
    if pid := os.fork():  # a group of its own, so that any process can end them all
        return os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])
    os.setpgid(0, 0)
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)
    memory.init(idle_seconds=0.2)
    rng, kills = random.Random(arguments.seed), 0
    pairs = [socket.socketpair(type=socket.SOCK_DGRAM) for _ in range(PROCESSES + 1)]
    inboxes, outboxes = zip(*pairs, strict=True)
    counts = words(memory.alloc("shared", 8))

    def start(position):
        seed = rng.random()
        if pid := os.fork():
            return pid
        held.clear()
        given = inboxes[position], outboxes, counts
        threading.Thread(target=work, args=(seed + 1, *given)).start()
        return work(seed, *given, forks=True)

    held, sent, deadline = [], [], time.monotonic() + arguments.seconds
    pids = [start(position) for position in range(PROCESSES)]
    try:
        while time.monotonic() < deadline:
            for _ in range(rng.randrange(400)):
                step(rng, held, inboxes[-1], outboxes, sent.append)
            position = rng.randrange(PROCESSES)
            os.kill(pids[position], signal.SIGKILL)
            pids[position], kills = start(position), kills + 1
        for pid in pids:
            os.kill(pid, signal.SIGKILL)
        for inbox in inboxes:
            with contextlib.suppress(BlockingIOError):
                while message := inbox.recv(4096, socket.MSG_DONTWAIT):
                    with contextlib.suppress(memory.StateError):
                        check(*pickle.loads(message))
        # A killed reader took some of our messages with it, and those hold their blocks.
        for message in sent:
            with contextlib.suppress(memory.StateError):
                check(*pickle.loads(message))
        time.sleep(0.5)
        while held:
            check(*held.pop())
        operations = int(counts[0])
        assert eventually(lambda: allocated("shared") == counts.nbytes), allocated("shared")
        assert eventually(lambda: allocated("disk") == 0), allocated("disk")
        memory.release()
        assert eventually(lambda: sum(shared_files()) < 1 << 20), shared_files()
    except BaseException:
        fail()
    print(f"{operations:,} operations and {kills} kills; every block was intact", flush=True)
    return 0


if __name__ == "__main__":
    sys.exit(main())
