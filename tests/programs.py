"""Random programs, which run alike on our memory and on torch's own and give a transcript.

A block has regions that lie side by side. On torch's memory each region is a tensor of its own, and
an export is an alias of part of it. All choices come from the seed, so the two runs stay in step
for as long as they agree.
"""

import contextlib
import copy
import io
import itertools
import os
import pickle
import random
import re

import numpy as np
import torch
from torch.utils import data

import memory

DTYPES = (torch.float32, torch.float32, torch.float32, torch.int32, torch.float64, torch.uint8)
LARGE = 1 << 16  # floats in a row that makes a loader's batch take its other path


class TorchBlock:
    def __init__(self, edges):
        sizes = [end - start for start, end in itertools.pairwise(edges)]
        self.edges, self.regions = edges, [torch.zeros(n, dtype=torch.uint8) for n in sizes]

    def export(self, region, start, end, dtype):
        return self.regions[region][start:end].view(dtype).detach()

    def write(self, region, start, content):
        self.regions[region][start : start + len(content)] = torch.tensor(list(content))


class OurBlock:
    def __init__(self, edges, handle):
        self.edges, self.handle = edges, handle
        memory.copy(handle, bytes(edges[-1]))

    def export(self, region, start, end, dtype):
        return self.handle.tensor(
            dtype, (end - start) // dtype.itemsize, self.edges[region] + start
        )

    def write(self, region, start, content):
        memory.copy(self.handle, content, dst_offset=self.edges[region] + start)


class Augmenting(data.Dataset):
    """It changes what it holds in place, as careless datasets do."""

    def __init__(self, held, width, as_array):
        self.held, self.width, self.as_array = held, width, as_array

    def __len__(self):
        return 4

    def __getitem__(self, index):
        self.held += 1
        row = torch.full((self.width,), float(self.held.reshape(-1)[:50].sum()) + index)
        return row.numpy() if self.as_array else row


def content_of(value):
    """Exact, whatever the dtype, and short."""
    if isinstance(value, torch.Tensor):
        value = value.detach().clone().numpy()
    return value.shape, str(value.dtype), hash(value.tobytes())


def bytes_of(storage):
    return torch.empty(0, dtype=torch.uint8).set_(storage)


class Program:
    """`make_block(edges, choice)` gives a TorchBlock or an OurBlock."""

    def __init__(self, seed, make_block):
        self.random, self.make_block = random.Random(seed), make_block
        self.regions, self.tensors, self.arrays, self.losses = [], [], [], []

    def run(self, length, slow_steps):
        steps = [self.new_block, self.new_block, self.drop, self.write, self.save, self.to_array]
        steps += 2 * [self.resize, self.keep_for_backward, self.backward]
        steps += 4 * [self.export, self.view, self.in_place]
        plan = self.random.choices(steps, k=length)
        for step in self.random.choices([self.fork, self.epoch, self.epoch], k=slow_steps):
            plan.insert(self.random.randrange(len(plan) + 1), step)
        transcript = []
        for step in [self.new_block, *plan]:
            try:
                result = step()
            except (RuntimeError, IndexError) as error:
                result = "Error: " + re.sub(r"\d+", "N", str(error))[:60]
            transcript.append((step.__name__, result, self.contents()))
        return transcript

    def contents(self):
        return [content_of(each) for each in self.tensors + self.arrays]

    def pick(self):
        return self.random.choice(self.tensors or [torch.zeros(3)])

    def span(self, nbytes, unit):
        start = self.random.randrange(nbytes // unit)
        return start * unit, self.random.randint(start + 1, nbytes // unit) * unit

    def new_block(self):
        """Some parts are exported before their region is, which then has to join them."""
        edges = [0]
        for _ in range(self.random.randint(1, 3)):
            edges.append(edges[-1] + 8 * self.random.randint(1, 12))
        block = self.make_block(edges, self.random.randrange(100))
        for region in range(len(edges) - 1):
            nbytes = edges[region + 1] - edges[region]
            for _ in range(self.random.randrange(4)):
                self.export_from(block, region, nbytes)
            self.regions.append((block, region, block.export(region, 0, nbytes, torch.uint8)))

    def export_from(self, block, region, nbytes):
        dtype = self.random.choice(DTYPES)
        self.tensors.append(block.export(region, *self.span(nbytes, dtype.itemsize), dtype))

    def unmoved_region(self):
        block, region, whole = self.random.choice(self.regions)
        if whole.untyped_storage().nbytes() != len(whole):
            raise IndexError("it has grown, and so has left its block")
        return block, region, len(whole)

    def export(self):
        self.export_from(*self.unmoved_region())

    def write(self):
        block, region, nbytes = self.unmoved_region()
        start, end = self.span(nbytes, 1)
        block.write(region, start, bytes(self.random.choices(range(64), k=end - start)))

    def drop(self):
        for held in (self.tensors, self.arrays):
            if held:
                held.pop(self.random.randrange(len(held)))

    def view(self):
        x, n = self.pick(), self.random.randrange(4)
        views = [
            lambda: x[n:],
            lambda: x[:: n + 1],
            lambda: x.view(2, -1).t(),
            lambda: x.detach(),
            lambda: x.view(torch.uint8),
            lambda: x[:1].expand(n + 1, *x.shape[1:]),
            lambda: x.as_strided((n + 1,), (1,), n),
        ]
        self.tensors.append(self.random.choice(views)())
        return self.tensors[-1].storage_offset(), self.tensors[-1].stride()

    def in_place(self):
        x, y, n = self.pick(), self.pick(), self.random.randrange(1, 9)
        common = min(len(x), len(y))
        operators = [
            lambda: x.fill_(n),
            lambda: x.add_(n),
            lambda: x.__setitem__(n % 3, n),
            lambda: x[:common].copy_(y[:common]),
            lambda: x[:common].add_(y[:common]),
            lambda: torch.maximum(x[:common], y[:common], out=x[:common]),
        ]
        self.random.choice(operators)()

    def resize(self):
        x, count = self.pick(), self.random.choice([0, 1, 5, 30, 3000])
        if x.is_shared():
            raise IndexError("torch's batches refuse to grow, and keep the shape; ours grow")
        before = x.untyped_storage().nbytes()
        try:
            if self.random.randrange(2):
                x.resize_(count)
            else:
                torch.ones(count, dtype=x.dtype, out=x.resize_(0))
        except RuntimeError:  # torch leaves it with a shape that its storage does not have
            self.tensors = [each for each in self.tensors if each is not x]
            self.losses.clear()
            raise
        bytes_of(x.untyped_storage())[before:] = 0
        return x.untyped_storage().nbytes()

    def keep_for_backward(self):
        x = self.pick()
        weight = torch.ones(x.shape, requires_grad=True)
        self.losses.append((weight, (weight * x).sum()))

    def backward(self):
        weight, loss = self.losses.pop(0)
        loss.backward()
        return content_of(weight.grad)

    def to_array(self):
        if self.random.randrange(3) or not self.arrays:
            self.arrays.append(self.pick().numpy())
        else:
            self.random.choice(self.arrays)[...] = 9

    def save(self):
        """What comes back has the same storages, whole, and the same aliases."""

        def through_a_file(chosen):
            torch.save(chosen, file := io.BytesIO())
            return torch.load(io.BytesIO(file.getvalue()))

        ways = [through_a_file, copy.deepcopy, lambda chosen: pickle.loads(pickle.dumps(chosen))]
        loaded = self.random.choice(ways)([self.pick() for _ in range(3)])
        storages = [each.untyped_storage() for each in loaded]
        addresses = [each.data_ptr() for each in storages]
        return (
            [(content_of(each), each.storage_offset()) for each in loaded],
            [content_of(bytes_of(each)) for each in storages],
            [addresses.index(each) for each in addresses],
        )

    def fork(self):
        """The child tells what it sees of the parent's next write, and then writes itself."""
        ours, theirs = self.random.choices([torch.zeros(1), *self.tensors, *self.arrays], k=2)
        (wait, go), (hear, tell) = os.pipe(), os.pipe()
        if not (pid := os.fork()):
            try:
                torch.set_num_threads(1)  # OpenMP's are gone
                os.read(wait, 1)
                os.write(tell, str(hash(tuple(self.contents()))).encode())
                theirs[...] = 5
            finally:
                os._exit(0)
        with contextlib.suppress(RuntimeError):  # as for one that is expanded
            ours[...] = 6
        os.write(go, b"1")
        status = os.waitpid(pid, 0)[1]
        for descriptor in (wait, go, tell):
            os.close(descriptor)
        with open(hear, "rb") as answer:
            return status, answer.read()

    def epoch(self):
        """Later steps and epochs work on its batches."""
        recent = self.tensors[-2:] + self.arrays[-2:]
        held = self.random.choice([torch.zeros(1), *recent, *recent])
        as_array = bool(self.random.randrange(2))
        dataset = Augmenting(held, self.random.choice([6, LARGE]), as_array)
        collate = np.stack if as_array else None
        batches = list(data.DataLoader(dataset, 2, num_workers=1, collate_fn=collate))
        (self.arrays if as_array else self.tensors).extend(batches)
