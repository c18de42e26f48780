"""The model that framework_core.py serves. It knows nothing of where its cache lies."""

import sys
from typing import Any

import torch
import torch.nn.functional as F


class GPT2(torch.nn.Module):
    def __init__(self, weights: dict[str, torch.Tensor], heads: int) -> None:
        super().__init__()
        self.names = {name: f"w{number}" for number, name in enumerate(weights)}
        for name, tensor in weights.items():
            self.register_buffer(self.names[name], tensor.detach().float().clone())
        self.heads, (self.positions, self.width) = heads, weights["wpe.weight"].shape
        self.layers = sum(name.endswith("ln_1.weight") for name in weights)
        self.token_bytes = self.layers * 2 * self.width * torch.float32.itemsize
        self.original: tuple[Any, Any] | None = None  # transformers' model and its tokenizer

    @classmethod
    def random(cls) -> "GPT2":
        torch.manual_seed(0)
        width, norms = 256, ["ln_f"]
        weights = {"wte.weight": torch.randn(256, width), "wpe.weight": torch.randn(512, width)}
        linears = {"attn.c_attn": (1, 3), "attn.c_proj": (1, 1)}
        linears |= {"mlp.c_fc": (1, 4), "mlp.c_proj": (4, 1)}
        for layer in range(4):
            norms += [f"h.{layer}.ln_1", f"h.{layer}.ln_2"]
            for name, (rows, columns) in linears.items():
                weights[f"h.{layer}.{name}.weight"] = (
                    torch.randn(rows * width, columns * width) / 16
                )
                weights[f"h.{layer}.{name}.bias"] = torch.zeros(columns * width)
        for name in norms:
            weights |= {f"{name}.weight": torch.randn(width), f"{name}.bias": torch.zeros(width)}
        return cls(weights, heads=4)

    @classmethod
    def load(cls, name: str) -> "GPT2":
        from transformers import AutoConfig, AutoTokenizer, GPT2LMHeadModel

        config = AutoConfig.from_pretrained(name)
        if config.model_type != "gpt2":
            sys.exit(f"this engine runs GPT-2 models, and {name} is a {config.model_type}")
        original = GPT2LMHeadModel.from_pretrained(name)
        model = cls(original.transformer.state_dict(), config.n_head)
        model.original = original, AutoTokenizer.from_pretrained(name)
        return model

    def encode(self, text: str) -> list[int]:
        return list(self.original[1].encode(text) if self.original else text.encode())

    def decode(self, tokens: list[int]) -> str:
        if self.original:
            return repr(self.original[1].decode(tokens))
        return f"tokens: ... {' '.join(map(str, tokens[-12:]))}"

    def reference(self, prompt: list[int], length: int) -> list[int]:
        """What transformers' greedy search gives, going on past any end of the text."""
        assert self.original is not None
        ids = torch.tensor([prompt])
        options = {"max_length": length, "do_sample": False, "eos_token_id": None}
        return list(self.original[0].generate(ids, **options)[0].tolist())

    def cache_shape(self, tokens: int) -> tuple[int, ...]:
        """Tokens come first, so a longer cache begins with the shorter one."""
        return tokens, self.layers, 2, self.heads, self.width // self.heads

    def weight(self, name: str) -> torch.Tensor:
        return self.get_buffer(self.names[name])

    def norm(self, x: torch.Tensor, name: str) -> torch.Tensor:
        return F.layer_norm(
            x, x.shape[-1:], self.weight(f"{name}.weight"), self.weight(f"{name}.bias")
        )

    def linear(self, x: torch.Tensor, name: str) -> torch.Tensor:
        return torch.addmm(self.weight(f"{name}.bias"), x, self.weight(f"{name}.weight"))

    @torch.no_grad()
    def next_tokens(self, new: list[list[int]], caches: list[torch.Tensor]) -> list[int]:
        """Greedy, for a batch. Each cache ends with room for its request's new tokens."""
        counts, device = [len(each) for each in new], caches[0].device
        ids = torch.tensor([token for each in new for token in each], device=device)
        ends = zip(counts, map(len, caches), strict=True)
        at = torch.cat([torch.arange(end - count, end, device=device) for count, end in ends])
        x = self.weight("wte.weight")[ids] + self.weight("wpe.weight")[at]
        for layer in range(self.layers):
            h = f"h.{layer}"
            qkv = self.linear(self.norm(x, f"{h}.ln_1"), f"{h}.attn.c_attn")
            parts = zip(qkv.view(len(x), 3, self.heads, -1).split(counts), caches, strict=True)
            seen = torch.cat([attend(part, cache[:, layer]) for part, cache in parts])
            x = x + self.linear(seen, f"{h}.attn.c_proj")
            wide = self.linear(self.norm(x, f"{h}.ln_2"), f"{h}.mlp.c_fc")
            x = x + self.linear(F.gelu(wide, approximate="tanh"), f"{h}.mlp.c_proj")
        last = torch.stack([each[-1] for each in x.split(counts)])
        return (self.norm(last, "ln_f") @ self.weight("wte.weight").T).argmax(1).tolist()


def attend(qkv: torch.Tensor, cache: torch.Tensor) -> torch.Tensor:
    """For one request and one layer. It puts the new keys and values at the cache's end."""
    start = len(cache) - len(qkv)
    cache[start:] = qkv[:, 1:]
    keys, values = cache.permute(1, 2, 0, 3)
    mask = torch.ones(len(qkv), len(cache), dtype=torch.bool, device=cache.device).tril(start)
    seen = F.scaled_dot_product_attention(qkv[:, 0].transpose(0, 1), keys, values, mask)
    return seen.transpose(0, 1).flatten(1)
