"""One workload in this process: `python bench/workloads.py NAME [--install]`.

It prints one JSON object. The models have their real shapes and random weights, so nothing is
downloaded. A workload gives a function that does one step, and the argument of each step; the
first step warms up, and is timed apart.
"""

import hashlib
import json
import random
import sys
import time
import warnings
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import torch


def resnet():
    from transformers import ResNetConfig, ResNetModel

    model, images = ResNetModel(ResNetConfig()).eval(), torch.randn(16, 3, 224, 224)
    return torch.inference_mode()(lambda _: model(images).pooler_output), range(3)


def bert():
    from transformers import BertConfig, BertModel

    model = BertModel(BertConfig(num_hidden_layers=6)).eval()

    @torch.inference_mode()
    def step(length):
        return model(torch.randint(30_000, (32, length))).pooler_output

    return step, [32, 16, 64, 24, 48]


def gpt2(layers):
    from transformers import GPT2Config, GPT2LMHeadModel

    return GPT2LMHeadModel(GPT2Config(n_layer=layers))


def training():
    model = gpt2(4).train()
    optimizer = torch.optim.AdamW(model.parameters())

    def step(_):
        tokens = torch.randint(50_000, (4, 128))
        loss = model(tokens, labels=tokens).loss
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        return loss.detach()

    return step, range(3)


def decoding():
    model = gpt2(6).eval()

    @torch.inference_mode()
    def step(count):
        tokens, cache = torch.randint(50_000, (1, 32)), None
        for _ in range(count):
            output = model(tokens, past_key_values=cache, use_cache=True)
            tokens, cache = output.logits[:, -1:].argmax(-1), output.past_key_values
        return output.logits

    return step, [8, 96]


def images():
    source = torch.randint(256, (48, 3, 448, 448), dtype=torch.uint8)
    mean, deviation = torch.rand(3, 1, 1), torch.rand(3, 1, 1) + 0.5

    def step(batch):
        x = source[:batch].float() / 255
        x = (x * 1.2 + 0.05).clamp(0, 1)
        x = 0.7 * x + 0.3 * x.flip(-1)
        return ((x - mean) / deviation).mean((2, 3))

    rng = random.Random(0)
    return step, [rng.randint(8, 48) for _ in range(17)]


def arrays():
    source = np.random.default_rng(0).random((400_000, 32))

    def step(rows):
        x = source[:rows]
        z = (x - x.mean(0)) / x.std(0)
        features = np.concatenate([np.clip(z, -1.5, 1.5), np.sqrt(np.abs(z)), z * z], axis=1)
        return features[z[:, 0] > 0].sum(0)

    rng = random.Random(0)
    return step, [rng.randint(20_000, 400_000) for _ in range(11)]


def tiny(threads):
    def loop(count):
        x = torch.ones(16)
        for _ in range(count):
            x = (x + x) * 0.5
        return x

    return on_threads(loop, threads), [5_000, 150_000 // threads**2]


def unlocked(sizes, count, threads=2):
    """TorchScript runs its whole loop without the interpreter lock."""
    torch.set_num_threads(1)
    with warnings.catch_warnings(action="ignore"):
        churn = torch.jit.CompilationUnit(CHURN).churn
    source = torch.ones(max(sizes) // 4)
    views = [source[: size // 4] for size in sizes]
    return on_threads(lambda count: churn(views, count), threads), [count // 20, count]


CHURN = """
def churn(views: List[Tensor], count: int):
    last = [views[0]]  # or the compiler would drop the unused results
    for i in range(count):
        last[0] = views[i % len(views)].neg().abs()
    return last[0][:4]
"""


def varied_sizes():
    rng = random.Random(0)
    return [int(2 ** rng.uniform(12, 20)) for _ in range(1000)]


def on_threads(loop, threads):
    def step(count):
        with ThreadPoolExecutor(threads) as team:
            return torch.stack(list(team.map(loop, [count] * threads)))

    return step


MODELS = {
    "ResNet-50, batch 16": resnet,
    "BERT, varying lengths": bert,
    "GPT-2 training step": training,
    "Token-by-token decoding": decoding,
    "Image pipeline": images,
    "NumPy pipeline": arrays,
}
WORKLOADS = MODELS | {
    "Tiny tensors, 1 thread": lambda: tiny(1),
    "Tiny tensors, 2 threads": lambda: tiny(2),
    "Unlocked threads, 4 KiB": lambda: unlocked([4 << 10], 300_000),
    "Unlocked threads, 64 KiB": lambda: unlocked([64 << 10], 100_000),
    "Unlocked threads, 1 MiB": lambda: unlocked([1 << 20], 10_000),
    "Unlocked threads, 4 KiB to 1 MiB": lambda: unlocked(varied_sizes(), 50_000),
}


def resident(field):
    """From /proc, since getrusage's peak is inherited from the parent."""
    lines = Path("/proc/self/status").read_text().splitlines()
    return next(int(line.split()[1]) * 1024 for line in lines if line.startswith(field))


def wait_for_warm_pages():
    """See `run` in rounds.py."""
    if "--warm" in sys.argv:
        print(flush=True)
        sys.stdin.read()


def time_workload(name):
    torch.manual_seed(0)
    step, (first, *rest) = WORKLOADS[name]()
    wait_for_warm_pages()
    start = time.perf_counter()
    results = [step(first)]
    warm = time.perf_counter()
    results += map(step, rest)
    times = {"first": warm - start, "seconds": time.perf_counter() - warm}
    digest = hashlib.sha256(b"".join(np.asarray(result).tobytes() for result in results))
    return times | {"rss": resident("VmHWM"), "digest": digest.hexdigest()}


def watch_return():
    """Drops 2 GiB of tensors of many sizes, and then calls nothing for 15 seconds."""
    rng, before = random.Random(0), resident("VmRSS")
    tensors, total = [], 0
    while total < 2 << 30:
        tensors.append(torch.ones(int(2 ** rng.uniform(6, 24))))
        total += tensors[-1].nbytes
    full = resident("VmRSS")
    tensors.clear()
    time.sleep(15)
    return {"returned": (full - resident("VmRSS")) / (full - before)}


def install_if_asked():
    if "--install" in sys.argv:
        import memory

        memory.init()
        memory.install()


if __name__ == "__main__":
    install_if_asked()
    print(json.dumps(watch_return() if sys.argv[1] == "return" else time_workload(sys.argv[1])))
