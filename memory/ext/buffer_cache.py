"""A key-value cache for transformers' `generate()` that grows in place."""

from __future__ import annotations

from typing import Any

import torch
from transformers import DynamicCache, PreTrainedConfig
from transformers.cache_utils import DynamicLayer, DynamicSlidingWindowLayer

import memory
from memory._native.checks import check_tag_name
from memory.ext.token_rows import TokenRows

Pair = tuple[torch.Tensor, torch.Tensor]


class BufferCache(DynamicCache):
    """`model.generate(**inputs, cache=BufferCache(model.config))`, after `memory.init()`.

    It holds what a `DynamicCache` would, but a step writes only its own token, where that copies
    all the earlier ones too. Its memory is charged to `tag`. It lies on the device of the model's
    keys, or on `place` if that has the same torch device, as `sim` and `cpu` do.
    """

    def __init__(
        self,
        config: PreTrainedConfig,
        *,
        tag: str | None = None,
        place: memory.PlaceLike | None = None,
    ) -> None:
        if not isinstance(config, PreTrainedConfig):
            raise memory.InvalidTypeError(
                f"BufferCache takes a model's config, got {type(config).__name__}"
            )
        if not memory.is_initialized():
            raise memory.NotInitializedError("BufferCache() was called before memory.init()")
        super().__init__(config=config)
        tag = None if tag is None else check_tag_name(tag)
        where = None if place is None else str(memory.current_place(place))
        for layer in self.layers:
            # Recurrent and compressed layers, and those of a model's own, stay what they are.
            if (ours := _IN_PLACE.get(type(layer))) is not None:
                layer.__class__ = ours
                vars(layer).update(_tag=tag, _place=where)


class BufferLayer(DynamicLayer):
    """`keys` and `values` are the truth, as in its base. Whatever replaces them is followed."""

    _tag: str | None
    _place: str | None
    _rows: tuple[TokenRows | None, TokenRows | None] = (None, None)

    def update(
        self, key_states: torch.Tensor, value_states: torch.Tensor, *args: Any, **kwargs: Any
    ) -> Pair:
        if _may_write():
            key_rows, value_rows = self._rows
            if (
                key_rows
                and key_rows.takes_next(self.keys, key_states)
                and value_rows
                and value_rows.takes_next(self.values, value_states)
            ):
                return self._keep(key_rows.append(key_states), value_rows.append(value_states), 1)
        if not self._can_write_in_place(key_states, value_states):
            self._rows = (None, None)
            return super().update(key_states, value_states, *args, **kwargs)
        if not self.is_initialized:
            self.lazy_initialization(key_states, value_states)
        return self._keep(*self._extended(key_states, value_states), key_states.shape[2])

    def _keep(self, keys: torch.Tensor, values: torch.Tensor, added: int) -> Pair:
        """Gives what attention is to see."""
        self.keys, self.values = keys, values
        return keys, values

    def _can_write_in_place(self, keys: torch.Tensor, values: torch.Tensor) -> bool:
        if not _may_write():
            return False
        for new, held in ((keys, self.keys), (values, self.values)):
            if type(new) is not torch.Tensor or new.ndim != 4 or new.is_meta or not new.numel():
                return False
            if held is not None and held.numel() and not _can_follow(held, new):
                return False
        return True

    def _extended(self, keys: torch.Tensor, values: torch.Tensor) -> Pair:
        """A refusal changes nothing."""
        key_rows, all_keys = self._extend(self._rows[0], self.keys, keys)
        value_rows, all_values = self._extend(self._rows[1], self.values, values)
        self._rows = key_rows, value_rows
        return all_keys, all_values

    def _extend(
        self, rows: TokenRows | None, held: torch.Tensor | None, new: torch.Tensor
    ) -> tuple[TokenRows, torch.Tensor]:
        if held is None or not held.numel():
            held = new[:, :, :0]
        if rows is not None and (whole := rows.extend(held, new)) is not None:
            return rows, whole
        place = memory.current_place(self._place or new.device)
        if memory.get_backend(place).torch_device(place.index or 0) != new.device:
            raise memory.PlaceError(
                f"the cache is to lie on {place}, but the keys are on {new.device}"
            )
        rows = TokenRows(new, held.shape[2] + new.shape[2], place, self._tag)
        whole = rows.extend(held, new)
        assert whole is not None  # it was made to fit
        return rows, whole

    def _take_back(self) -> None:
        """After the base has made copies, so that no layer holds its tokens twice."""
        if self._rows[0] is None or self.keys is None or self.values is None:
            return
        if self._can_write_in_place(self.keys, self.values):
            self.keys, self.values = self._extended(
                self.keys.new_empty(_without_tokens(self.keys)),
                self.values.new_empty(_without_tokens(self.values)),
            )
        else:
            self._rows = (None, None)

    def reorder_cache(self, beam_idx: torch.LongTensor) -> None:
        super().reorder_cache(beam_idx)
        self._take_back()

    def batch_repeat_interleave(self, repeats: int) -> None:
        super().batch_repeat_interleave(repeats)
        self._take_back()

    def batch_select_indices(self, indices: torch.Tensor) -> None:
        super().batch_select_indices(indices)
        self._take_back()

    def reset(self) -> None:
        self._rows = (None, None)
        super().reset()

    def __getstate__(self) -> dict[str, Any]:
        """A copy has the tokens alone, and takes Buffers of its own at its next step."""
        state = {name: value for name, value in vars(self).items() if name != "_rows"}
        held = [name for name in ("keys", "values") if state[name] is not None]
        return state | {name: state[name].detach().clone() for name in held}


class BufferWindowLayer(BufferLayer, DynamicSlidingWindowLayer):
    def _keep(self, keys: torch.Tensor, values: torch.Tensor, added: int) -> Pair:
        self.cumulative_length += added
        past = self.sliding_window - 1
        if getattr(self, "record_past", False):  # for a crop that is to come
            self.keys, self.values = keys, values
            return keys[:, :, -past - added :], values[:, :, -past - added :]
        if keys.shape[2] <= past:
            return super()._keep(keys, values, added)
        self.keys, self.values = keys[:, :, -past:], values[:, :, -past:]
        return keys, values


_IN_PLACE: dict[type, type[BufferLayer]] = {
    DynamicLayer: BufferLayer,
    DynamicSlidingWindowLayer: BufferWindowLayer,
}


def _may_write() -> bool:
    """A graph and a backward pass both count on tensors that are never written again."""
    return not (torch.compiler.is_compiling() or torch.is_grad_enabled())


def _without_tokens(tensor: torch.Tensor) -> tuple[int, ...]:
    return (*tensor.shape[:2], 0, *tensor.shape[3:])


def _can_follow(held: torch.Tensor, new: torch.Tensor) -> bool:
    """Otherwise `torch.cat` has to promote it, or to say what is wrong."""
    is_alike = held.dtype is new.dtype and held.device == new.device
    return is_alike and _without_tokens(held) == _without_tokens(new)
