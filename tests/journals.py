"""Writes journals as docs/formats.md describes them, without the library's help."""

import json
import struct
import zlib

import numpy as np

MAGIC = b"device-memory j\n"
START = 1_700_000_000 * 10**9
PAGE = 4096
ALLOC, FREE, FREE_REQUESTED, FREE_COMPLETED = 1, 2, 3, 4
SEGMENT_ALLOC, SEGMENT_FREE, SEGMENT_MAP, SEGMENT_UNMAP = 5, 6, 7, 8
REFUSAL, LABEL, MAPPED, UNMAPPED, STEP, CAUSE = 9, 10, 11, 12, 13, 14
EVENT = np.dtype("<u8,<u8,<u8,<u4,<u4,<u4,<u4")
EVENT.names = "stamp", "address", "size", "stack", "tags", "place", "stream"

TORCH = "/env/lib/python3.12/site-packages/torch"
CALL = (f"{TORCH}/nn/modules/module.py", 1750, "_call_impl")
BACKWARD = (f"{TORCH}/autograd/graph.py", 820, "_engine_run_backward")
OPTIMIZER = (f"{TORCH}/optim/adam.py", 240, "step")
LOADER = (f"{TORCH}/utils/data/dataloader.py", 700, "__next__")


def user(line):
    return ("/app/train.py", line, "main")


def packed(body):
    data, last = bytearray([0]), (0,) * 7
    for event in np.frombuffer(body, EVENT).tolist():
        stamp, address, size, stack, *context = event
        is_new, step = context != list(last[4:]), (address - last[1] + 2**63) % 2**64 - 2**63
        head = ((stamp >> 8) - (last[0] >> 8)) << 5 | is_new << 4 | stamp & 15
        for number in (
            head,
            2 * step if step >= 0 else -2 * step - 1,
            size,
            stack,
            *context * is_new,
        ):
            while number >= 128:
                data.append(number & 127 | 128)
                number >>= 7
            data.append(number)
        last = event
    return data


def compressed(kind, process, body):
    data, length = (packed(body), len(body) // 40) if kind == 1 else (body, len(body))
    data = zlib.compress(data)
    return struct.pack("<4sIIII", b"dmc2", kind, process, len(data), length) + data


def _is_of_job(line):
    return line.startswith((b'{"note": "job"', b'{"note": "ending"'))


class Journal:
    """Its clock moves on by `tick` nanoseconds with each event."""

    def __init__(self, tick=1_000_000, chunk=16 * PAGE, version=1):
        self.time, self.tick, self.chunk, self.version = 0, tick, chunk, version
        self.processes, self.sites = [], []

    def process(self, name="main", pid=None):
        pid = 100 + len(self.processes) if pid is None else pid
        self.processes.append(Process(self, name, pid))
        return self.processes[-1]

    def site(self, kind, *frames):
        """Gives its id. It needs version 2."""
        self.sites.append(
            {"note": "site", "id": len(self.sites) + 1, "kind": kind, "frames": frames}
        )
        return len(self.sites)

    def sample(self, used, *processes, limit=None):
        """As `Process.job`, with the details of version 2. The processes are always busy."""
        usual = dict.fromkeys(("heap", "own", "inherited", "copied"), 0) | {"busy": self.time}
        self.processes[0].job(used, limit, *((each, usual | given) for each, given in processes))

    def chunks(self):
        if self.sites:
            yield compressed(4, 0, "".join(json.dumps(each) + "\n" for each in self.sites).encode())
        if self.version == 2:
            lines = [line for each in self.processes for line in each.lines if _is_of_job(line)]
            yield from (compressed(3, 0, line) for line in lines)
        for number, process in enumerate(self.processes):
            for kind, bodies in ((2, process.note_bodies()), (1, process.event_bodies())):
                for body in bodies:
                    if self.version == 2:
                        yield compressed(kind, number, body)
                        continue
                    size = -(-(40 + len(body)) // PAGE) * PAGE
                    header = struct.pack("<8sIII20x", b"dmchunk", size, kind, number)
                    yield (header + body).ljust(size, b"\0")

    def save(self, path, ended=True, error=0):
        with open(path, "wb") as file:
            header_size = PAGE if self.version == 1 else 48
            file.seek(header_size)
            file.writelines(self.chunks())
            fields = MAGIC, self.version, ended, START, file.tell(), len(self.processes), error
            file.seek(0)
            file.write(struct.pack("<16sIIQQII", *fields).ljust(header_size, b"\0"))
        return path


class Process:
    def __init__(self, journal, name, pid):
        self.journal, self.pid, self.name = journal, pid, name
        self.lines, self.ids, self.arrays, self.rows = [], {}, [], []
        self.top = 1 << 40
        self.note("process", pid=pid, name=name)

    def note(self, kind, **fields):
        self.lines.append(json.dumps({"note": kind, **fields}).encode() + b"\n")

    def id(self, kind, **fields):
        key = kind, repr(fields)
        if key not in self.ids:
            self.ids[key] = len(self.ids) + 1
            self.note(kind, id=self.ids[key], **fields)
        return self.ids[key]

    def stack(self, *frames, module="", role=""):
        return self.id("stack", module=module, role=role, frames=frames)

    def place(self, name):
        return self.id("place", name=name)

    def event(self, action, address=0, size=0, stack=0, tags=(), place="cpu", stream=0):
        self.journal.time += self.journal.tick
        tags = self.id("tags", names=tags) if tags else 0
        place = self.place(place) if isinstance(place, str) else place
        stamp = self.journal.time << 8 | action
        self.rows.append((stamp, address, size, stack, tags, place, stream))

    def events(self, actions, addresses, sizes, stacks=0, place="cpu"):
        """Many at once, from arrays."""
        self._flush()
        records = np.zeros(len(actions), EVENT)
        times = self.journal.time + self.journal.tick * np.arange(1, len(actions) + 1)
        self.journal.time += self.journal.tick * len(actions)
        records["stamp"], records["address"] = times << 8 | actions, addresses
        records["size"], records["stack"], records["place"] = sizes, stacks, self.place(place)
        self.arrays.append(records)

    def alloc(self, size, *frames, module="", tags=(), place="cpu", address=None):
        """Gives what `free` and `label` take."""
        if address is None:
            address, self.top = self.top, self.top + -(-size // 64) * 64
        block = address, size, self.stack(*frames, module=module), tags, place
        self.event(ALLOC, *block)
        return block

    def free(self, *blocks):
        for block in blocks:
            self.event(FREE, *block)

    def label(self, block, role, module=""):
        self.event(LABEL, block[0], stack=self.stack(module=module, role=role), place=0)
        return block

    def mapped(self, address, size, module):
        self.event(MAPPED, address, size, self.stack(module=module, role="parameters"), place=0)

    def step(self):
        self.event(STEP, place=0)

    def job(self, used, limit, *processes):
        """Each of the processes is a Process and a dict of the parts that are not 0."""
        parts = ("allocated", "resident", "pool", "shared", "mapped_files", "other")
        rows = [
            {"pid": each.pid, "name": each.name} | dict.fromkeys(parts, 0) | given
            for each, given in processes
        ]
        self.note("job", time=self.journal.time, used=used, limit=limit, processes=rows)

    def _flush(self):
        self.arrays.append(np.array(self.rows, EVENT))
        self.rows = []

    def event_bodies(self):
        self._flush()
        room = (self.journal.chunk - 40) // EVENT.itemsize
        for records in self.arrays:
            for first in range(0, len(records), room):
                yield records[first : first + room].tobytes()

    def note_bodies(self):
        body = b""
        for line in self.lines:
            if self.journal.version == 2 and _is_of_job(line):
                continue
            if body and 40 + len(body) + len(line) > self.journal.chunk:
                yield body
                body = b""
            body += line
        yield body


def every_kind(version=1):
    """A small job with every action and every kind of note."""
    journal = Journal(chunk=PAGE, version=version)
    main, worker = journal.process(), journal.process("worker")
    main.event(SEGMENT_ALLOC, main.top, 1 << 20)
    main.event(SEGMENT_MAP, main.top + (1 << 20), 1 << 20)
    main.label(main.alloc(1000, user(1), tags=("model",)), "parameters", "fc")
    main.mapped(1 << 30, 5000, "embed")
    main.event(SEGMENT_ALLOC, 1 << 50, 1 << 20, place="cuda:0")
    for _ in range(5):
        worker.free(worker.alloc(300, LOADER, user(2), place="shared"))
        kept = main.alloc(200, CALL, user(3), module="fc")
        main.free(main.alloc(100, BACKWARD, user(4)))
        main.step()
    main.job(9000, 10_000, (main, {"resident": 7000}), (worker, {"resident": 1000}))
    main.event(FREE_REQUESTED, *kept)
    main.event(FREE_COMPLETED, *kept)
    main.event(SEGMENT_UNMAP, (1 << 40) + (1 << 20), 4096)
    main.event(SEGMENT_FREE, 1 << 50, 1 << 20, place="cuda:0")
    main.event(UNMAPPED, 1 << 30, 5000, place=0)
    main.event(REFUSAL, 77, 1 << 35, main.stack(user(5)))
    return journal


def run(capsys, name, path, *options, status=0):
    """What the command prints: its error, its JSON or its text."""
    from memory.cli import main

    assert main([name, str(path), *map(str, options)]) == status
    out, err = capsys.readouterr()
    return err if status == 2 else json.loads(out) if "--json" in options else out
