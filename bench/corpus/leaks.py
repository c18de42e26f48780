"""Programs with one planted leak each.

The line that allocates what piles up ends in `# leak`. Where there is no such line, a comment
`# process: NAME` names the process.
"""

import functools
import json
import multiprocessing
import subprocess
import threading
import time

from common import KEPT, main, native, requests, training


def outputs_each_step():
    for _, _, output, _ in training():
        KEPT.append(output.detach().softmax(-1))  # leak


def view_of_a_large_tensor():
    for _, _, output, _ in training():
        KEPT.append((output.detach() * 2)[0, :4])  # leak


def one_number_each_step():
    for _, _, _, loss in training():
        KEPT.append(loss.detach().clone())  # leak


def every_tenth_step():
    for step, model, _, _ in training(100):
        if step % 10 == 9:
            KEPT.append([each.detach().clone() for each in model.parameters()])  # leak


def validation_each_epoch():
    import torch

    for step, model, _, _ in training(80):
        for _ in range(8 * (step % 16 == 15)):
            KEPT.append(model(torch.rand(128, 64)).detach() + 1)  # leak


def metric_that_concatenates():
    import torch

    seen = torch.zeros(0, 1024)
    for _, _, output, _ in training():
        seen = torch.cat([seen, output.detach()])  # leak
    KEPT.append(seen)


def hook_that_keeps_activations():
    def keep(module, inputs, output):
        KEPT.append(output.detach().clone())  # leak

    for step, model, _, _ in training():
        if step == 0:
            model[0].register_forward_hook(keep)


def begins_halfway():
    for step, _, output, _ in training(80):
        if step >= 40:
            KEPT.append(output.detach().clone())  # leak


def inference_with_its_graph():
    import torch

    model, x = torch.nn.Linear(256, 2048), torch.rand(64, 256)
    for _ in requests():
        KEPT.append(model(x))  # leak


def lists_of_floats_each_step():
    for _, _, output, _ in training():
        KEPT.append(output.tolist())  # leak


def arrays_each_request():
    import numpy

    for _ in requests():
        KEPT.append(numpy.ones(1 << 16))  # leak


def arrays_and_then_a_pause():
    import numpy

    for _ in requests(60):
        KEPT.append(numpy.ones(1 << 17))  # leak
    time.sleep(1.5)
    print(numpy.mean([len(KEPT)]))


def arrays_in_bursts():
    import numpy

    for _ in requests(6, 0.3):
        for _ in range(20):
            KEPT.append(numpy.ones(1 << 15))  # leak


def array_that_is_appended_to():
    import numpy

    history = numpy.zeros(0)
    for _ in requests():
        history = numpy.append(history, numpy.ones(10_000))  # leak
    KEPT.append(history)


def cache_with_no_bound():
    import numpy

    @functools.cache
    def embedding(key):
        return numpy.full(1 << 15, key)  # leak

    KEPT.append(embedding)
    for number in requests():
        embedding(number), embedding(number // 2)


def one_request_in_five():
    import numpy

    for number in requests(200):
        scratch = numpy.ones(1 << 17)  # leak
        if number % 5 == 0:
            KEPT.append(scratch)


def dicts_each_request():
    for number in requests():
        KEPT.extend([{"request": number, "part": part} for part in range(3000)])  # leak


def dicts_beside_temporary_ones():
    """Python hands each dead `options` on to the next line, and no allocator sees that."""
    for _ in requests():
        for _ in range(2000):
            options = {"verbose": False}
            del options
            KEPT.append({"seen": True})  # leak


def bytes_each_request():
    for _ in requests():
        KEPT.append(b"x" * (400_000 + len(KEPT)))  # leak


def parsed_json():
    text = json.dumps([{"name": f"item {n}", "score": n / 7} for n in range(2000)])
    for _ in requests():
        KEPT.append(json.loads(text))  # leak


def log_that_only_grows():
    KEPT.append(log := bytearray())
    line = b"a line of the log\n" * 30_000
    for _ in requests():
        log += line  # leak


def errors_with_their_frames():
    def handle(number):
        body = bytearray(500_000)  # leak
        raise ValueError(len(body) + number)

    for number in requests():
        try:
            handle(number)
        except ValueError as error:
            KEPT.append(error)


def objects_and_then_a_pause():
    for number in requests(120):
        KEPT.append([str(number + part) for part in range(10_000)])  # leak
    time.sleep(2)


def objects_in_a_thread():
    def serve():
        for number in requests():
            KEPT.append([(number, str(part)) for part in range(4000)])  # leak

    thread = threading.Thread(target=serve)
    thread.start()
    thread.join()


def arrow_tables():
    import pyarrow

    values = list(range(50_000))
    for _ in requests():
        KEPT.append(pyarrow.table({"values": values}))  # leak


def native_library():
    library = native("native.so")
    for _ in requests():
        library.work(500, 1000, 1)  # leak


def another_program():
    subprocess.run([native("helper"), "leak"], check=True)  # process: helper


def in_a_spawned_worker(is_worker=False):
    if is_worker:
        for number in requests():
            KEPT.append([str(number + part) for part in range(8000)])  # leak
        return
    worker = multiprocessing.get_context("spawn").Process(target=in_a_spawned_worker, args=[True])
    worker.start()
    worker.join()


def in_a_loaders_worker():
    import torch

    class Caching(torch.utils.data.Dataset):
        def __len__(self):
            return 600

        def __getitem__(self, index):
            KEPT.append(bytes([index % 256]) * 300_000)  # leak
            time.sleep(0.005)
            return torch.ones(16)

    for _ in torch.utils.data.DataLoader(Caching(), 4, num_workers=2):
        pass


def dataset_that_workers_copy():
    import torch

    items = [{"id": n, "text": f"sample {n} " * 8} for n in range(300_000)]  # leak
    KEPT.append(items)
    options = {"shuffle": True, "num_workers": 2, "collate_fn": lambda rows: len(repr(rows))}
    for _ in torch.utils.data.DataLoader(items, 1000, **options):
        time.sleep(0.01)


if __name__ == "__main__":
    main(globals())
