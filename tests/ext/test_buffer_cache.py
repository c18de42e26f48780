"""BufferCache gives what transformers' own cache does."""

import copy
import io
import mmap
import pickle

import pytest
import torch
import transformers as hf
from helpers import allocated

import memory
from memory.ext.transformers import BufferCache

SHAPE = {
    "vocab_size": 50,
    "hidden_size": 64,
    "intermediate_size": 64,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "initializer_range": 0.3,
    "eos_token_id": None,
    "bos_token_id": None,
    "pad_token_id": 0,
}
CONFIGS = {
    "plain": lambda: hf.GPT2Config(
        vocab_size=50,
        n_embd=64,
        n_layer=2,
        n_head=4,
        initializer_range=0.3,
        eos_token_id=None,
        bos_token_id=None,
        pad_token_id=0,
    ),
    "grouped": lambda: hf.LlamaConfig(**SHAPE),
    "window": lambda: hf.MistralConfig(**SHAPE, sliding_window=6),
    "mixed": lambda: hf.Gemma2Config(**SHAPE, head_dim=16, sliding_window=6),
}
MODES = {
    "greedy": {},
    "sampling": {"do_sample": True, "num_return_sequences": 2},
    "beams": {"num_beams": 3},
    "lookup": {"prompt_lookup_num_tokens": 3},
}


def model_of(name):
    torch.manual_seed(0)
    return hf.AutoModelForCausalLM.from_config(CONFIGS[name]()).eval()


def generate(model, batch=2, **options):
    ids = torch.tensor([[1, 2, 3, 4, 1, 2, 3, 4, 1, 2], [0, 0, 0, 7, 8, 9, 7, 8, 9, 5]])[:batch]
    torch.manual_seed(1)
    return model.generate(ids, attention_mask=ids.ne(0).long(), max_new_tokens=70, **options)


def states(tokens, seed=0, batch=2):
    generator = torch.Generator().manual_seed(seed)
    return torch.rand(2, batch, 2, tokens, 16, generator=generator).unbind()


@pytest.fixture(params=["cpu", "sim:0", "pinned"])
def place(request):
    """A row for each head, one row, and no virtual memory."""
    memory.init(sim_devices=1)
    with torch.no_grad():
        yield request.param


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("name", CONFIGS)
def test_the_tokens_are_those_of_the_default(place, name, mode):
    model, batch = model_of(name), 1 if mode == "lookup" else 2
    cache = BufferCache(model.config, tag="kv", place=place)
    ours = generate(model, batch, cache=cache, **MODES[mode])
    assert torch.equal(ours, generate(model, batch, **MODES[mode]))
    assert {str(memory.place_of(layer.keys)) for layer in cache.layers} == {place}
    del cache
    assert memory.tag_stats(place)["kv"].current == 0


def test_an_encoder_and_decoder_model_takes_it(cpu):
    torch.manual_seed(0)
    config = hf.T5Config(
        vocab_size=50,
        d_model=32,
        d_kv=8,
        d_ff=32,
        num_layers=2,
        num_heads=4,
        eos_token_id=None,
        decoder_start_token_id=0,
    )
    model = hf.T5ForConditionalGeneration(config).eval()
    cache = hf.EncoderDecoderCache(BufferCache(config), hf.DynamicCache(config=config))
    assert torch.equal(generate(model, cache=cache), generate(model))


@pytest.mark.parametrize("name", ["grouped", "window"])
def test_it_stays_in_place_and_takes_little_more_than_its_tokens(place, name):
    config = CONFIGS[name]()
    config.sliding_window = 300 if name == "window" else None
    cache, moves, last = BufferCache(config, place=place), 0, None
    for step in range(1000):
        keys, _ = cache.update(*states(1 if step else 100), 0)
        moves += last is not None and abs(keys.data_ptr() - last) > 256
        last, held = keys.data_ptr(), 2 * keys.nbytes
        del keys, _
        assert allocated(place) <= 1.05 * held + 8 * mmap.PAGESIZE
    assert moves <= (1 if name == "grouped" and place != "pinned" else 80)


@pytest.mark.parametrize(
    "change",
    [
        lambda cache: cache.crop(-3),
        lambda cache: cache.reorder_cache(torch.tensor([1, 1])),
        lambda cache: cache.batch_repeat_interleave(2),
        lambda cache: cache.batch_select_indices(torch.tensor([1])),
        lambda cache: cache.reset(),
        lambda cache: setattr(cache.layers[0], "keys", cache.layers[0].keys.flip(2)),
    ],
)
@pytest.mark.parametrize("is_held", [False, True])
def test_each_change_matches_the_default_and_spares_earlier_tensors(place, change, is_held):
    config = CONFIGS["grouped"]()
    caches = BufferCache(config, place=place), hf.DynamicCache(config=config)
    earlier, results = [], []
    for cache in caches:
        cache.update(*states(10), 0)
        earlier += [cache.layers[0].keys] * is_held
        change(cache)
        batch = 2 if cache.layers[0].keys is None else len(cache.layers[0].keys)
        results.append(cache.update(*states(4, 1, batch), 0))
    torch.testing.assert_close(*results, rtol=0, atol=0)
    assert not is_held or torch.equal(*earlier)


def test_copies_of_a_prefix_go_their_own_ways(place):
    cache = BufferCache(CONFIGS["grouped"](), place=place)
    prefix, _ = cache.update(*states(10), 0)
    torch.save(prefix, io.BytesIO())  # which reads all of its storage
    saved = pickle.dumps(cache)
    assert len(saved) < 4 * prefix.nbytes + 4000
    copies = [cache, copy.deepcopy(cache), pickle.loads(saved)]
    results = [each.update(*states(1, seed), 0)[0] for seed, each in enumerate(copies)]
    for seed, keys in enumerate(results):
        assert torch.equal(keys, torch.cat([prefix, states(1, seed)[0]], 2))


def test_a_refusal_loses_no_token(place):
    cache = BufferCache(CONFIGS["grouped"](), place=place, tag="kv")
    before = cache.update(*states(100), 0)[0].clone()
    memory.tag("kv", limit=memory.tag_stats(place)["kv"].current * 3 // 2)
    with pytest.raises(memory.OutOfMemoryError):
        cache.update(*states(100, 1), 0)
    memory.tag("kv", limit=None)
    keys, _ = cache.update(*states(1, 2), 0)
    assert torch.equal(keys, torch.cat([before, states(1, 2)[0]], 2))


def test_gradients_pass_through_it(cpu):
    gradients = []
    for make in (BufferCache, lambda config: hf.DynamicCache(config=config)):
        model = model_of("grouped")
        cache = make(model.config)
        sum(model(torch.tensor([[n, 2]]), cache=cache).logits.sum() for n in (1, 3)).backward()
        gradients.append([each.grad for each in model.parameters()])
    torch.testing.assert_close(*gradients)


@pytest.mark.parametrize("name", ["grouped", "window"])
@torch.no_grad()
def test_it_compiles_as_one_graph(cpu, name):
    model, results = model_of(name), []
    compiled = torch.compile(model, backend="eager", fullgraph=True)
    for cache, run in (
        (BufferCache(model.config), compiled),
        (hf.DynamicCache(config=model.config), model),
    ):
        model(torch.tensor([[1, 2, 3]]), cache=cache)
        run(torch.tensor([[4]]), cache=cache)
        results.append(model(torch.tensor([[5]]), cache=cache).logits)
    torch.testing.assert_close(*results)


def test_bad_use_is_named():
    config = CONFIGS["grouped"]()
    with pytest.raises(memory.NotInitializedError, match=r"memory\.init"):
        BufferCache(config)
    with pytest.raises(memory.InvalidTypeError, match="config, got str"):
        BufferCache("gpt2")
