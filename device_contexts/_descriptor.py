"""DeviceDescriptor: the device that an engine or a kernel was built for."""

from __future__ import annotations

import warnings
from typing import Any, Literal

import attrs

import memory
from device_contexts import _descriptor_text
from device_contexts._pool import get
from memory import PlaceLike, current_place, places
from memory import device_info as info

_warned: set[tuple[DeviceDescriptor, str]] = set()


@attrs.frozen(kw_only=True)
class DeviceDescriptor:
    """Store it beside what you built, and find a device for that when you load it.

    Example: `DeviceDescriptor.parse(DeviceDescriptor.of("cuda:0").serialize()).resolve()`.
    """

    kind: str  # the kind of the place that it was made from
    index: int  # the index of that place
    vendor: str  # a device must have the same
    name: str  # a device of the same name is preferred
    architecture: str  # a device must have the same
    capability: tuple[int, int] | None = None  # the compute capability, on NVIDIA alone
    dla: bool = False  # TensorRT's deep learning accelerator, beside a Jetson's GPU

    def __attrs_post_init__(self) -> None:
        if not isinstance(self.kind, str) or not self.kind.strip():
            raise memory.InvalidValueError(f"a descriptor's kind must be a name, got {self.kind!r}")

    @classmethod
    def of(cls, place: PlaceLike | int | None = None) -> DeviceDescriptor:
        """Describes a device, by default the current one."""
        device = info(place)
        return cls(
            kind=device.place.kind,
            index=device.place.index or 0,
            vendor=device.vendor,
            name=device.name,
            architecture=device.architecture,
            capability=device.capability,
        )

    @classmethod
    def parse(cls, text: str | bytes) -> DeviceDescriptor:
        """Read our JSON, or Torch-TensorRT's device string. Damage raises FormatError."""
        return cls(**_descriptor_text.read(text))

    def serialize(self, format: Literal["json", "tensorrt"] = "json") -> str:
        """Our JSON, or with "tensorrt" the device string of Torch-TensorRT."""
        return _descriptor_text.write(attrs.asdict(self), format)

    def resolve(self) -> memory.Place:
        """The best present device of this vendor and architecture.

        The same name counts most, then being current, then the recorded index. With none,
        PlaceError lists what was wanted and what was found.
        """
        present = [info(place) for place in places() if self._same_side(place)]
        candidates = [device for device in present if self._fits(device)]
        if not candidates:
            found = "; ".join(f"{_describe(each)} at {each.place}" for each in present)
            raise memory.PlaceError(f"no device fits {_describe(self)}; found {found or 'none'}")

        def rank(device: memory.DeviceInfo) -> tuple[bool, ...]:
            place = device.place
            current = memory.get_backend(place).current_device() == place.index
            return (
                self._same_name(device),
                place is current_place(),
                place.kind == self.kind,
                current,
                place.index == self.index,
            )

        return max(candidates, key=rank).place

    def switch_required(self, place: PlaceLike | int | None = None) -> str | None:
        """Why a place, by default the current one, will not do; None if it will."""
        device = info(place)
        if not self._fits(device):
            return f"{device.place} is {_describe(device)}, and {_describe(self)} is needed"
        if not self._same_name(device) and self._same_name(better := info(self.resolve())):
            return f"{device.place} is {device.name}, and {better.place} is {self.name} itself"
        return None

    def activate(self, *inputs: Any) -> memory.Scope[tuple[Any, ...]]:
        """Switch to a fitting device, and give the inputs on it: `with d.activate(x) as (x,):`.

        Tensors and Buffers are moved, also inside lists, tuples and dicts. A switch warns once.
        """

        def switch(undo: memory.Undo) -> tuple[Any, ...]:
            reason = self.switch_required()
            target = current_place() if reason is None else self.resolve()
            if reason is not None and (self, reason) not in _warned:
                _warned.add((self, reason))
                # Above this function stand the scope's two, and then the `with` statement.
                warnings.warn(f"switching to {target}: {reason}", RuntimeWarning, stacklevel=4)
            undo.enter(memory.use(target))
            return _moved(inputs, target)

        return memory.Scope(switch)

    @property
    def _for_host(self) -> bool:
        try:
            return memory.Place(self.kind).is_host
        except memory.PlaceError:  # a kind that this machine does not know
            return False

    def _same_side(self, place: memory.Place) -> bool:
        """Asking an accelerator for its properties starts its driver, which a host's need not."""
        return place.is_host == self._for_host

    def _fits(self, device: memory.DeviceInfo) -> bool:
        return (device.vendor, device.architecture) == (self.vendor, self.architecture)

    def _same_name(self, device: memory.DeviceInfo) -> bool:
        return self.dla or self._for_host or device.name == self.name


def _describe(device: DeviceDescriptor | memory.DeviceInfo) -> str:
    return f"{device.name} ({device.vendor} {device.architecture})"


def _moved(inputs: tuple[Any, ...], place: memory.Place) -> tuple[Any, ...]:
    import torch
    from torch.utils._pytree import tree_map_only

    def move(value: torch.Tensor | memory.Buffer) -> torch.Tensor | memory.Buffer:
        source = memory.place_of(value)
        if source is place:
            return value
        if isinstance(value, memory.Buffer):
            return value.to(place)
        context = get(place)
        simulated = any(
            not end.is_host and memory.get_backend(end).host_visible for end in (source, place)
        )
        if value.device != context.device and not simulated:
            return value.to(context.device)
        # To torch both are the CPU, so `to` would leave it where it is, or not wait for its stream.
        memory.get_backend(source).current_stream(source.index or 0).synchronize()
        target = context.empty(value.shape, value.dtype)
        context.stream.synchronize()
        return target.copy_(value)

    moved: tuple[Any, ...] = tree_map_only((torch.Tensor, memory.Buffer), move, inputs)
    return moved
