"""What the two training programs share: a small model, its data, a leak, and ranks by fork."""

import hashlib
import json
import os
import random
import sys
import tempfile
import traceback
from pathlib import Path

import numpy
import torch

import memory

MiB = 1 << 20
EPOCHS, STEPS_IN_EPOCH = 3, 4
LEAK = 24 * MiB
leaked = []


def seed(number):
    random.seed(number)
    numpy.random.seed(number)
    torch.manual_seed(number)


def samples(ranks=1):
    """Seven batches of two, so that an epoch's last step accumulates only one."""
    return torch.randn(14 * ranks, 8, generator=torch.Generator().manual_seed(1))


class Net(torch.nn.Module):
    """Its loss depends on each of the three global generators."""

    def __init__(self, ballast=0):
        super().__init__()
        self.layers = torch.nn.Sequential(
            torch.nn.Linear(8, 16), torch.nn.Dropout(0.3), torch.nn.Linear(16, 1)
        )
        self.ballast = torch.nn.Parameter(torch.ones(ballast // 4), requires_grad=False)

    def forward(self, x):
        scale = 1 + random.random() + numpy.random.rand() if self.training else 1
        return {"loss": (scale * self.layers(x) - 1).square().mean()}


def digest(model):
    tensors = [each.flatten()[:1000] for each in model.state_dict().values()]
    return hashlib.sha256(torch.cat(tensors).numpy().tobytes()).hexdigest()


def used():
    return memory.job_stats().used


def limit_job(room):
    memory.init(job=True)
    memory.install()
    limit = used() + room
    memory.init(job_limit=limit)
    return limit


def leak():
    leaked.append(torch.ones(LEAK, dtype=torch.uint8))


def pass_soft_limit():
    memory.init(job_soft_limit=MiB)


def forked(function, ranks=1, **options):
    """Each rank's result, from a fork of its own. The ranks of a group meet through a file."""
    with tempfile.TemporaryDirectory() as folder:
        children = []
        for rank in range(ranks):
            if pid := os.fork():
                children.append(pid)
                continue
            try:
                if ranks > 1:
                    _join_group(f"file://{folder}/group", rank, ranks)
                Path(folder, str(rank)).write_text(json.dumps(function(**options)))
            except BaseException:
                traceback.print_exc()
            finally:
                sys.stderr.flush()
                os._exit(0)
        for pid in children:
            os.waitpid(pid, 0)
        return [json.loads(Path(folder, str(rank)).read_text()) for rank in range(ranks)]


def _join_group(address, rank, ranks):
    os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank), GROUP_RANK="0")
    os.environ.update(WORLD_SIZE=str(ranks), LOCAL_WORLD_SIZE=str(ranks))
    os.environ.update(MASTER_ADDR="127.0.0.1", MASTER_PORT="0", GLOO_SOCKET_IFNAME="lo")
    os.environ.update(TORCHELASTIC_RUN_ID="test", OMP_NUM_THREADS="1")
    torch.distributed.init_process_group("gloo", address, rank=rank, world_size=ranks)


def main(train):
    """Takes `train`'s options as JSON, and prints each rank's result."""
    torch.set_num_threads(1)
    options = json.loads(sys.argv[1])
    if options.pop("shared_job", False):
        memory.init(job=True)
    print("", json.dumps(forked(train, **options)), sep="\n", flush=True)
    os._exit(0)  # tearing the framework down would take longer than the run did
