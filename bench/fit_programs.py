"""The programs that fit.py starts."""

import gc
import json
import os
import subprocess
import sys
import tempfile
import time


def records(count):
    for n in range(count):
        path = f"images/{n % 1000:03}/{n:08}.jpg"
        yield {"id": n, "path": path, "label": n % 1000, "box": [n / 7, n / 5, n / 3, n / 2]}


def train():
    """A step for each line of the input."""
    import torch

    layer = torch.nn.TransformerEncoderLayer(256, 4, 1024, batch_first=True)
    model = torch.nn.TransformerEncoder(layer, 4, enable_nested_tensor=False)
    optimizer, batch = torch.optim.Adam(model.parameters()), torch.randn(4, 128, 256)
    for _ in sys.stdin:
        began = time.perf_counter()
        optimizer.zero_grad()
        model(batch).square().mean().backward()
        optimizer.step()
        print(time.perf_counter() - began, flush=True)


class Rows:
    def __init__(self, get, count):
        self.get, self.count = get, count

    def __len__(self):
        return self.count

    def __getitem__(self, index):
        return self.get(index)


def in_arrow(count, is_mapped):
    """The first rank writes a file. Each then maps it, as `datasets` does, or reads it in."""
    import pyarrow as pa
    import torch

    with tempfile.TemporaryDirectory(dir="/var/tmp") as folder:
        paths = [os.path.join(folder, "rows.arrow")]
        if os.environ["RANK"] == "0":
            subprocess.run(
                [sys.executable, __file__, "write_arrow", *paths, str(count)], check=True
            )
        torch.distributed.broadcast_object_list(paths)
        table = pa.ipc.open_file((pa.memory_map if is_mapped else pa.OSFile)(*paths)).get_batch(0)
        torch.distributed.barrier()
    return Rows(lambda index: table.slice(index, 1).to_pylist()[0], count)


def write_arrow(path, count):
    import pyarrow as pa

    batch = pa.RecordBatch.from_pylist(list(records(int(count))))
    with pa.ipc.new_file(path, batch.schema) as file:
        file.write(batch)


def read(kind):
    """A rank. Its 4 workers read all of a million items, and then the PSS is added up."""
    import psutil
    import pyarrow as pa
    import torch

    import memory

    count, one = 1_000_000, next(records(1))
    pa.RecordBatch.from_pylist([one]).to_pylist()  # so that every kind has the same code loaded
    memory.init()
    memory.shared_once("warm-up", memory.SharedList)
    torch.distributed.init_process_group("gloo")
    dataset = {
        "none": lambda: Rows(lambda index: dict(one), count),
        "list": lambda: list(records(count)),
        "pyarrow": lambda: in_arrow(count, False),
        "pyarrow, mapped": lambda: in_arrow(count, True),
        "SharedList": lambda: memory.shared_once("rows", lambda: memory.SharedList(records(count))),
    }[kind]()
    gc.collect()  # or chance decides whether the workers make a full one, and copy torch's objects
    options = {"num_workers": 4, "collate_fn": len, "persistent_workers": True, "shuffle": True}
    loader = torch.utils.data.DataLoader(dataset, 1000, **options)
    assert sum(loader) == count
    torch.distributed.barrier()
    if os.environ["RANK"] == "0":
        processes = psutil.Process().parent().children(recursive=True)
        pss = sum(each.memory_full_info().pss for each in processes)
        print(json.dumps({"pss": pss, "packed": getattr(dataset, "nbytes", None)}))
    torch.distributed.barrier()
    torch.distributed.destroy_process_group()


if __name__ == "__main__":
    globals()[sys.argv[1]](*sys.argv[2:])
