"""The pool's reserved memory in replay, against a model of the policy of torch's CUDA allocator.

`python bench/packing.py [TRACE...]` uses made-up traces whose sizes vary a thousandfold, and any
recorded ones. It counts bytes, so its figures are the same on every machine.
"""

import functools
import itertools
import random
import statistics
import sys
from pathlib import Path

from rounds import marked, show_table

from memory.report import replay
from memory.report.read import reading, snapshot

KiB, MiB, GiB = 1 << 10, 1 << 20, 1 << 30
SEEDS = range(20)


class Made:
    """A block is a number, which is also its address."""

    def __init__(self):
        self.sizes, self.events = [], []

    def new(self, nbytes):
        self.sizes.append(int(nbytes))
        self._add("alloc", len(self.sizes) - 1)
        return len(self.sizes) - 1

    def drop(self, *blocks):
        for block in blocks:
            self._add("free_completed", block)

    def _add(self, action, block):
        self.events.append({"action": action, "addr": block, "size": self.sizes[block]})

    def history(self):
        return snapshot.read({"segments": [], "device_traces": [self.events]}).histories[0]


def churn(rng, least, live, in_order):
    trace, held = Made(), []
    for _ in range(4000):
        held.append(trace.new(least * 1000 ** rng.random()))
        if len(held) > live:
            trace.drop(held.pop(0 if in_order else rng.randrange(len(held))))
    return trace


def serving(rng, width, at_once):
    """Prompts of 8 to 8,000 tokens through six layers, whose key-value caches grow by copying."""
    trace, requests, row = Made(), [], 2 * width
    for _ in range(60):
        tokens = int(8 * 1000 ** rng.random())
        x, cache = trace.new(tokens * row), []
        for _ in range(6):
            qkv = trace.new(3 * tokens * row)
            cache += [trace.new(tokens * row) for _ in "kv"]
            scores, seen = trace.new(2 * tokens * tokens), trace.new(tokens * row)
            trace.drop(qkv, scores, x)
            wide = [trace.new(4 * tokens * row) for _ in "ab"]
            x = trace.new(tokens * row)
            trace.drop(seen, *wide)
        trace.new(8 * tokens)  # the answer, which is kept
        trace.drop(trace.new(16 * tokens * row), x)
        for at in itertools.chain(range(12), range(12)):
            old, cache[at] = cache[at], trace.new(trace.sizes[cache[at]] + row)
            trace.drop(old)
        requests.append(cache)
        if len(requests) >= at_once:
            trace.drop(*requests.pop(rng.randrange(len(requests))))
    return trace


def few_large(rng, live):
    """As in inference on long inputs: a few blocks of up to 6 GiB, whose sizes rise and fall."""
    trace, held, size = Made(), [], 2 * GiB
    trace.new(3 * GiB)  # the weights
    for _ in range(300):
        size = min(max(size * rng.uniform(0.7, 1.4), GiB / 2), 6 * GiB)
        held.append(trace.new(size * rng.choice((0.5, 1))))
        trace.drop(trace.new(size / 1000))
        if len(held) > live:
            trace.drop(held.pop(rng.randrange(len(held))))
    return trace


# These must also stay within 1.05 times their peak.
LARGE = {f"Up to 6 GiB, {live} live": functools.partial(few_large, live=live) for live in (2, 5)}
FAMILIES = {
    "1 KiB to 1 MiB, 500 live": lambda rng: churn(rng, KiB, 500, False),
    "16 KiB to 16 MiB, 200 live": lambda rng: churn(rng, 16 * KiB, 200, False),
    "64 KiB to 64 MiB, 50 live, freed in order": lambda rng: churn(rng, 64 * KiB, 50, True),
    "64 KiB to 64 MiB, 200 live": lambda rng: churn(rng, 64 * KiB, 200, False),
    "1 MiB to 1 GiB, 20 live": lambda rng: churn(rng, MiB, 20, False),
    "Serving, width 768, one request at a time": lambda rng: serving(rng, 768, 1),
    "Serving, width 4,096, five at a time": lambda rng: serving(rng, 4096, 5),
}


def ratios(trace):
    """Ours over the peak allocated, and over the model."""
    ours, model = (
        replay.replay(trace, None, name, lambda steps: None) for name in ("pool", "torch")
    )
    reserved = ours["peak_reserved"]
    return reserved / ours["peak_allocated"], reserved / model["peak_reserved"]


def rows(paths):
    for path in paths:
        for trace in reading.read(Path(path)).histories:
            peak, model = ratios(trace)
            name = f"{Path(path).name}, {trace.place}"
            yield name, marked(f"{peak:.3f}", peak <= 1.05), marked(f"{model:.3f}", model <= 1), "-"
    for name, make in (LARGE | FAMILIES).items():
        traces = (make(random.Random(seed)).history() for seed in SEEDS)
        peaks, models = zip(*map(ratios, traces), strict=True)
        peak, model = map(statistics.geometric_mean, (peaks, models))
        over_peak = marked(f"{peak:.3f}", name not in LARGE or max(peaks) <= 1.05)
        yield name, over_peak, f"{model:.3f}", marked(f"{max(models):.3f}", max(models) <= 1)


if __name__ == "__main__":
    table = list(rows(sys.argv[1:]))
    print(
        "Targets: no more than the model, and for a recorded or a large trace 1.05 times its peak."
    )
    show_table(("Trace", "Over the peak", "Over the model", f"The worst of {len(SEEDS)}"), table)
    sys.exit(any("MISSED" in cell for row in table for cell in row))
