"""The report names the lines whose blocks pile up, and no others."""

import random

import pytest
from helpers import MiB
from journals import BACKWARD, CALL, OPTIMIZER, TORCH, Journal, run, user

LEAK = "/app/train.py:9 in main"


@pytest.fixture
def process():
    return Journal().process()


@pytest.fixture
def growth(process, tmp_path, capsys):
    def read(**header):
        path = process.journal.save(tmp_path / "trace", **header)
        return run(capsys, "report", path, "--json")[0]["growth"]

    return read


@pytest.fixture(params=["with steps", "without steps"])
def train(request, process):
    """Builds a model and trains it. `extra` is called in each step, which takes a second."""

    def steps(count, extra=lambda step: None, layers=12):
        for _ in range(layers):
            process.alloc(MiB, (f"{TORCH}/nn/modules/linear.py", 1, "__init__"), user(1))
        for step in range(count):
            process.journal.time = (step + 1) * 10**9
            held = [process.alloc(MiB, CALL, user(2), module=f"{n}") for n in range(layers)]
            extra(step)
            gradients = []
            while held:
                gradients.append(process.alloc(MiB, BACKWARD, user(3)))
                process.free(held.pop())
            for _ in range(0 if step else layers):
                process.alloc(2 * MiB, OPTIMIZER, user(4))
            if steps.marked:
                process.step()
            process.free(*gradients)

    steps.marked = request.param == "with steps"
    return steps


@pytest.mark.parametrize("size", [4, 64 * MiB])
@pytest.mark.parametrize("ending", ["cut short", "freed"])
@pytest.mark.parametrize("temporaries", [0, 30])
def test_one_block_a_step_is_found(process, train, growth, size, ending, temporaries):
    pile, rng = [], random.Random(0)

    def leak(step):
        others = [process.alloc(256 * MiB, user(9)) for _ in range(rng.randint(0, temporaries))]
        pile.append(process.alloc(size, user(9)))
        process.free(*others)

    train(40, leak)
    if ending == "freed":
        process.free(*reversed(pile))
        process.alloc(1, user(10))
    (row,) = growth(ended=ending == "freed")
    assert (row["name"], row["bytes"], row["blocks"]) == (LEAK, 40 * size, 40)
    assert row["bytes_per_second"] == pytest.approx(size, rel=0.1)
    assert row["blocks_per_second"] == pytest.approx(1, rel=0.1)
    rates = row["bytes_per_step"], row["blocks_per_step"]
    assert rates == ((size, 1) if train.marked else (None, None))


@pytest.mark.parametrize("steps", [0, 1, 2, 3, 5, 40])
def test_building_and_training_are_no_growth(train, growth, steps):
    train(steps, layers=100)
    assert growth() == []


def test_activations_of_a_first_step_that_was_cut_short_are_no_growth(process, growth):
    for layer in range(100):
        process.alloc(MiB, CALL, user(2), module=f"layers.{layer}")
    assert growth(ended=False) == []


def test_layers_built_by_hand_before_a_long_quiet_run_are_no_growth(process, growth):
    for _ in range(200):
        process.alloc(MiB, user(1))
    for _ in range(5):
        process.journal.time += 10**9
        process.free(process.alloc(MiB, user(2)))
    assert growth() == []


@pytest.mark.parametrize("made", [lambda step: step < 28, lambda step: 1 + 200 // 2**step])
def test_a_warm_up_that_levels_off_is_no_growth(process, train, growth, made):
    train(40, lambda step: [process.alloc(MiB, user(9)) for _ in range(made(step) * (step < 30))])
    assert growth() == []


def test_a_warm_up_that_slows_to_a_crawl_is_no_growth(process, train, growth):
    train(40, lambda step: [process.alloc(MiB, user(9)) for _ in range(round(99 * 0.89**step))])
    assert growth() == []


@pytest.mark.parametrize("seed", range(4))
@pytest.mark.parametrize("capacity", [3, 20])
def test_a_bounded_cache_is_no_growth(process, train, growth, seed, capacity):
    cache, rng = [], random.Random(seed)

    def remember(step):
        cache.append(process.alloc(rng.randrange(1, MiB), user(9)))
        if len(cache) > capacity:
            process.free(cache.pop(rng.randrange(len(cache)) if seed else 0))

    train(40, remember)
    assert growth() == []


def test_a_cache_whose_size_wavers_upwards_at_the_end_is_no_growth(process, train, growth):
    cache = []

    def remember(step):
        size = 100 + step // 5
        cache.extend(process.alloc(MiB, user(9)) for _ in range(10 if step else 100))
        while len(cache) > size:
            process.free(cache.pop(0))

    train(41, remember)
    assert growth() == []


def test_a_leak_inside_a_library_is_told_from_its_neighbours_on_the_same_line(
    process, train, growth
):
    library, cache = "/env/site-packages/models/llama.py", []

    def forward(step):
        process.alloc(8, (library, 1, "keep"), CALL, user(9), module="attention")
        cache.append(process.alloc(MiB, (library, 2, "cache"), CALL, user(9), module="mlp"))
        if step >= 10:
            process.free(cache.pop(0))

    train(40, forward)
    (row,) = growth()
    assert (row["name"], row["library"], row["bytes"]) == (LEAK, "models/llama.py:1 in keep", 320)
    assert (row["role"], row["module"]) == ("activations", "attention")


def test_a_leak_in_a_long_evaluation_after_the_last_step_is_found(process, train, growth):
    train(5, layers=2)
    for _ in range(400):
        process.journal.time += 10**8
        process.alloc(100, user(9))
    assert [(row["name"], row["bytes_per_step"]) for row in growth()] == [(LEAK, None)]


def test_four_steps_are_enough_and_the_text_gives_the_rates(process, tmp_path, capsys):
    for step in range(4):
        process.journal.time = step * 2 * 10**9
        process.alloc(MiB, user(9)), process.step()
    text = run(capsys, "report", process.journal.save(tmp_path / "trace"))
    assert f"4.00 MiB 4 1.00 MiB in 1 block 512.00 KiB in 0.5 blocks {LEAK}" in " ".join(
        text.split()
    )


def test_state_that_replaces_older_state_is_no_growth(process, growth):
    old = [process.alloc(MiB + n, user(1)) for n in range(100)]
    for n, block in enumerate(old):
        process.journal.time += 10**8
        process.alloc(MiB + n, user(9)), process.free(block)
        process.free(*[process.alloc(5, user(2)) for _ in range(20)])
    assert growth() == []


@pytest.mark.parametrize("epochs", [4, 6, 50])
def test_a_leak_once_an_epoch_is_found(process, train, growth, epochs):
    train(20 * epochs, lambda step: step % 20 == 19 and process.alloc(MiB, user(9)), layers=2)
    (row,) = growth()
    assert (row["name"], row["bytes"]) == (LEAK, epochs * MiB)
    assert row["bytes_per_second"] == pytest.approx(MiB / 20, rel=0.15)


@pytest.mark.parametrize("epochs", [2, 3, 5])
def test_a_pile_that_each_epoch_empties_is_no_growth(process, train, growth, epochs):
    pile = []

    def keep(step):
        while step % 30 == 0 and pile:
            process.free(pile.pop())
        pile.append(process.alloc(MiB, user(9)))

    train(30 * epochs, keep, layers=2)
    assert growth() == []


def test_a_block_that_is_replaced_by_ever_larger_ones_is_found(process, train, growth):
    held = []

    def concatenate(step):
        held.append(process.alloc((step + 1) * MiB, user(9)))
        process.free(*held[:-1])
        del held[:-1]

    train(40, concatenate)
    (row,) = growth()
    assert (row["name"], row["bytes"], row["blocks"]) == (LEAK, 40 * MiB, 1)
    assert row["bytes_per_second"] == pytest.approx(MiB, rel=0.1)


@pytest.mark.parametrize("seed", range(10))
def test_a_block_that_is_replaced_by_ones_of_any_size_is_no_growth(process, train, growth, seed):
    held, rng = [process.alloc(1, user(9))], random.Random(seed)

    def replace(step):
        held.append(process.alloc(rng.randrange(64 * MiB), user(9)))
        process.free(held.pop(0))

    train(rng.choice([12, 40]), replace, layers=2)
    assert growth() == []


def test_a_pause_does_not_hide_a_leak(process, growth):
    for _ in range(60):
        process.journal.time += 10**7
        process.alloc(MiB, user(9))
    process.journal.time += 10**11
    process.free(*[process.alloc(8, user(10)) for _ in range(3)])
    assert [row["name"] for row in growth()] == [LEAK]


@pytest.mark.parametrize(
    ("turns", "wait", "names"), [(200, 10**7, []), (20, 10**7, [LEAK]), (3, 10**11, [LEAK])]
)
def test_a_pile_is_set_up_if_the_work_goes_on_at_another_place(process, growth, turns, wait, names):
    for _ in range(60):
        process.journal.time += 10**7
        process.alloc(MiB, user(9))
    for _ in range(turns):
        process.journal.time += wait
        process.free(process.alloc(8, user(10), place="cuda:0"))
    assert [row["name"] for row in growth()] == names


@pytest.mark.parametrize(("passes", "names"), [(1, []), (12, ["/app/model.py:21 in forward"])])
@pytest.mark.parametrize("has_embedding", [False, True])
def test_layers_with_no_names_pile_up_only_over_several_passes(
    process, growth, passes, names, has_embedding
):
    for _ in range(passes):
        process.free(process.alloc(64, user(1)))
        if has_embedding:
            process.free(process.alloc(MiB, ("/app/model.py", 58, "forward"), CALL, user(2)))
        for _ in range(32):
            layer = ("/app/model.py", 21, "forward"), CALL, ("/app/model.py", 60, "forward")
            process.alloc(MiB, *layer, CALL, user(2))
    assert [row["name"] for row in growth()] == names
