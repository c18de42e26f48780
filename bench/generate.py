"""BufferCache against transformers' DynamicCache: tokens a second, and memory.

Each cache starts with the same random keys and values, in place of a prompt. `generate()` then
makes tokens with one and with the other, in turns. Neither runs under install().
"""

import argparse
import statistics
import sys
import time

import torch
from rounds import marked, show_table
from timing import Row
from transformers import AutoModelForCausalLM, DynamicCache

import memory
from memory.ext.transformers import BufferCache

GPT2, SMOL = "distilbert/distilgpt2", "HuggingFaceTB/SmolLM2-135M-Instruct"
# A model, its batch, the tokens at the start, and the least speed-up.
CASES = [(GPT2, 8, 768, 1.6), (SMOL, 4, 2048, 1.15), (GPT2, 1, 16, 1), (SMOL, 1, 16, 1)]
STEPS = 8  # in a turn


@torch.no_grad()
def filled(cache, model, batch, tokens):
    sample = model(torch.zeros(batch, 1, dtype=torch.long), use_cache=True).cache
    torch.manual_seed(0)
    for number, layer in enumerate(sample.layers):
        _, heads, _, width = layer.keys.shape
        keys, values = torch.randn(2, batch, heads, tokens, width, device=model.device) / 4
        cache.update(keys, values, number)
    return cache


def turn(model, cache, ids):
    """The seconds, and the tokens so far."""
    start = time.perf_counter()
    options = {"max_new_tokens": STEPS, "do_sample": False, "eos_token_id": None, "pad_token_id": 0}
    ids = model.generate(ids, attention_mask=torch.ones_like(ids), cache=cache, **options)
    ids.cpu()  # which waits for a device
    return time.perf_counter() - start, ids


def measure(model, batch, tokens, turns):
    """Our times for a step, theirs, and the most memory that we took."""
    makers = BufferCache(model.config, tag="kv"), DynamicCache(config=model.config)
    caches = [filled(cache, model, batch, tokens) for cache in makers]
    ids, times = (
        [torch.ones(batch, tokens + 1, dtype=torch.long, device=model.device)] * 2,
        ([], []),
    )
    worst, place = 0.0, memory.current_place(model.device)
    page = memory.Buffer(place, sparse=True).page_size
    for number in range(2 * turns + 2):
        side = (number + number // 2) % 2
        seconds, ids[side] = turn(model, caches[side], ids[side])
        times[side].append(seconds / STEPS)
        held = [each for layer in caches[0].layers for each in (layer.keys, layer.values)]
        rows = sum(batch * each.shape[1] if place.is_host else 1 for each in held)
        taken = memory.tag_stats(place)["kv"].current - rows * page
        worst = max(worst, taken / sum(each.nbytes for each in held))
        del held
    if not torch.equal(*ids):
        sys.exit("the two caches gave different tokens")
    return times[0][1:], times[1][1:], worst


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--turns", type=int, default=15)
    parser.add_argument("--short", action="store_true", help="the short contexts alone")
    parser.add_argument("--device", default="cpu")
    arguments = parser.parse_args()
    memory.init()
    table = []
    for name, batch, tokens, least in CASES[-2:] if arguments.short else CASES:
        model = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
        # A short context stays short, by starting anew.
        starts = [arguments.turns] if tokens > 100 else [4] * arguments.turns
        runs = [measure(model.to(arguments.device), batch, tokens, turns) for turns in starts]
        theirs, ours = ([each for run in runs for each in run[side]] for side in (1, 0))
        row, worst = Row("", theirs, "", ours, None), max(run[2] for run in runs)
        speed = "{:.3f} ({:.3f} to {:.3f})".format(row.ratio, *row.interval)
        table.append(
            (
                f"{name.partition('/')[2]}, batch {batch}, from {tokens:,} tokens",
                f"{statistics.median(row.our_times) * 1000:.0f} ms",
                marked(speed, row.ratio >= least),
                f"≥ {least}",
                marked(f"{worst:.3f}", worst <= 1.05),
            )
        )
    memory_header = "Memory over the tokens', less a page a row (≤ 1.05)"
    show_table(
        ("Model", "DynamicCache's step", "Our speed over it", "Target", memory_header), table
    )
    return any("MISSED" in cell for row in table for cell in row)


if __name__ == "__main__":
    sys.exit(main())
