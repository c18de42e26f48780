"""Programs that look as if they leaked, and do not."""

import collections
import functools
import gc
import json
import multiprocessing
import random
import subprocess
import time

from common import KEPT, main, native, record, requests, training


def plain_training():
    for _ in training():
        pass


def transformer_with_adam():
    import torch

    layer = torch.nn.TransformerEncoderLayer(64, 4, 256, batch_first=True)
    model = torch.nn.TransformerEncoder(layer, 6)
    optimizer = torch.optim.Adam(model.parameters())
    for _ in range(40):
        optimizer.zero_grad()
        model(torch.rand(8, 32, 64)).mean().backward()
        optimizer.step()


def warm_up():
    for step, _, output, _ in training():
        if step < 25:
            KEPT.append(output.detach().clone())


def replay_buffer_that_fills():
    KEPT.append(replay := collections.deque(maxlen=60))
    for _, _, output, _ in training(80):
        replay.append(output.detach().clone())


def three_best_checkpoints():
    for step, model, _, _ in training():
        if step % 6 == 5:
            KEPT[:] = [*KEPT[-2:], [each.detach().clone() for each in model.parameters()]]


def outputs_for_each_epoch():
    for step, _, output, _ in training(90):
        if step % 30 == 0:
            KEPT.clear()
        KEPT.append(output.detach().clone())


def validation_that_is_dropped():
    import torch

    for step, model, _, _ in training(48):
        if step % 16 == 15:
            with torch.no_grad():
                outputs = [model(torch.rand(32, 64)) for _ in range(100)]
            print(float(torch.cat(outputs).mean()))
            del outputs


def lengths_that_vary():
    import torch

    rng = random.Random(0)
    for _, model, _, _ in training(80):
        KEPT[:] = [model(torch.rand(rng.randint(8, 512), 64))]


def one_long_forward_pass():
    import torch

    model = torch.nn.Sequential(*(torch.nn.Linear(256, 256) for _ in range(300)))
    KEPT.append(model(torch.rand(1024, 256)))


def one_pass_of_a_recurrent_cell():
    import torch

    class Recurrent(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.cell = torch.nn.GRUCell(128, 128)

        def forward(self, inputs):
            state = torch.zeros(64, 128)
            for each in inputs:
                state = self.cell(each, state)
            return state

    KEPT.append(Recurrent()(torch.rand(400, 64, 128)))


def building_a_large_model():
    import torch

    KEPT.append(torch.nn.Sequential(*(torch.nn.Linear(512, 512) for _ in range(150))))


def accumulating_gradients():
    import torch

    model = torch.nn.Sequential(*(torch.nn.Linear(256, 256) for _ in range(12)))
    optimizer = torch.optim.SGD(model.parameters(), 0.01)
    for number in requests(48):
        model(torch.rand(64, 256)).mean().backward()
        if number % 16 == 15:
            optimizer.step()
            optimizer.zero_grad()


def workers_on_a_tensor():
    import torch

    data = torch.utils.data.TensorDataset(torch.rand(40_000, 256))
    for _ in range(2):
        for _ in torch.utils.data.DataLoader(data, 256, shuffle=True, num_workers=2):
            time.sleep(0.005)


def dataset_and_then_training():
    KEPT.extend(record(number) for number in range(300_000))
    for _ in training():
        pass


def bounded_cache_of_arrays():
    import numpy

    embedding = functools.lru_cache(64)(lambda key: numpy.full(1 << 15, key))
    KEPT.append(embedding)
    for number in requests():
        embedding(number)


def cache_of_a_fixed_vocabulary():
    import numpy

    rng, embedding = random.Random(0), functools.cache(lambda key: numpy.full(1 << 13, key))
    KEPT.append(embedding)
    for _ in requests():
        sum(embedding(rng.randrange(300)) for _ in range(8))


def sessions_that_come_and_go():
    import numpy

    rng, sessions = random.Random(0), {}
    for number in requests(300, 0.005):
        sessions[number + rng.randint(5, 60)] = numpy.ones(rng.randint(1000, 100_000))
        sessions.pop(number, None)
    KEPT.append(sessions)


def loading_and_then_serving():
    import numpy

    KEPT.extend(numpy.ones(1 << 15) for _ in requests(200, 0.002))
    for number in requests():
        (KEPT[number] * 2).sum()


def buffer_that_doubles_early():
    import numpy

    scratch, rng = numpy.ones(16), random.Random(0)
    for _ in requests():
        if len(scratch) < rng.randint(1, 1 << 20):
            scratch = numpy.ones(2 * len(scratch))
        scratch.copy()


def bounded_cache_of_objects():
    KEPT.append(cache := collections.deque(maxlen=80))
    for number in requests():
        cache.append([record(number + part) for part in range(1000)])


def objects_that_are_flushed():
    for number in requests(180):
        if number % 45 == 0:
            KEPT.clear()
        KEPT.append([str(number + part) for part in range(15_000)])


def cycles_that_are_collected():
    for number in requests():
        node = {"body": bytearray(600_000)}
        node["self"] = node
        if number % 40 == 0:
            gc.collect()


def index_and_then_idle_serving():
    KEPT.extend([record(number + part) for part in range(2000)] for number in requests(80))
    for number in requests(40, 0.04):
        len(KEPT[number])


def parsing_and_dropping():
    text = json.dumps([record(number) for number in range(8000)])
    for _ in requests(100):
        KEPT[:] = json.loads(text)


def arrow_tables_in_a_window():
    import pyarrow

    values, tables = list(range(50_000)), collections.deque(maxlen=50)
    KEPT.append(tables)
    for _ in requests():
        tables.append(pyarrow.table({"values": values}))


def native_library_that_frees():
    library = native("native.so")
    for _ in requests():
        library.work(500, 1000, 0)


def another_program_that_frees():
    subprocess.run([native("helper")], check=True)


def _task(number):
    return len([record(number + part) for part in range(20_000)])


def pool_of_short_tasks():
    with multiprocessing.get_context("fork").Pool(2, maxtasksperchild=10) as pool:
        pool.map(_task, range(100), 1)


if __name__ == "__main__":
    main(globals())
