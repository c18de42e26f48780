"""What the corpus's programs share. Each is a function, named by the first argument."""

import ctypes
import subprocess
import sys
import time
from pathlib import Path

HERE = Path(__file__).parent
KEPT = []  # it outlives the function, as a program's globals do


def requests(count=150, seconds=0.01):
    for number in range(count):
        yield number
        time.sleep(seconds)


def training(steps=60, width=256):
    """After each step's backward pass: its number, the model, its output and its loss."""
    import torch

    model = torch.nn.Sequential(
        torch.nn.Linear(64, width), torch.nn.ReLU(), torch.nn.Linear(width, 1024)
    )
    optimizer = torch.optim.SGD(model.parameters(), 0.01, momentum=0.9)
    for step in requests(steps, 0.02):
        optimizer.zero_grad()
        output = model(torch.rand(64, 64))
        loss = output.square().mean()
        loss.backward()
        optimizer.step()
        yield step, model, output, loss


def record(number):
    return {"id": number, "text": f"sample number {number} " * 4, "tokens": [number, number + 1]}


def native(output):
    """Builds native.c, as a library or as a program, in the working folder."""
    if not Path(output).exists():
        kind = ["-shared", "-fPIC"] * output.endswith(".so")
        subprocess.run(["cc", "-O1", *kind, HERE / "native.c", "-o", output], check=True)
    return ctypes.CDLL(f"./{output}") if output.endswith(".so") else f"./{output}"


def main(programs):
    programs[sys.argv[1]]()
