"""The segments and blocks of a snapshot, as torch's viewer has them."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from typing import Any

from memory.recording.origins import is_our_frame


def owner_of(tags: list[str], module: str, role: str, frames: list[Any]) -> dict[str, Any]:
    """The keys that say where a block or an event came from."""
    frames = [frame for frame in frames if not is_our_frame(frame["filename"])]
    # The viewer shows user_metadata.
    known = {"tags": tags, "user_metadata": "/".join(tags), "module": module, "role": role}
    return {"frames": frames} | {name: value for name, value in known.items() if value}


def segments_of(
    rows: Iterable[Any], owners: Callable[[Any], dict[str, Any]], labels: dict[int, dict[str, Any]]
) -> list[dict[str, Any]]:
    """`rows` are as `Capture.blocks` gives them. `labels` are by address."""
    segments: list[dict[str, Any]] = []
    for (
        device,
        first,
        small,
        pending,
        address,
        size,
        nbytes,
        guard,
        stream,
        key,
    ) in rows:
        if first:
            segments.append(
                {
                    "device": device,
                    "address": address,
                    "stream": stream,
                    "segment_type": "small" if small else "large",
                    "segment_pool_id": (0, 0),
                    "is_expandable": False,
                    "blocks": [],
                }
            )
        blocks = segments[-1]["blocks"]
        if not nbytes:
            blocks.append(_block(address, size))
            continue
        if guard:
            blocks.append(_block(address, guard))
        state = "active_pending_free" if pending else "active_allocated"
        label = labels.get(address + guard, {})
        blocks.append(_block(address + guard, size - guard, nbytes, state) | owners(key) | label)
    for segment in segments:
        active = [block for block in segment["blocks"] if block["state"] != "inactive"]
        allocated = [block for block in active if block["state"] == "active_allocated"]
        segment["total_size"] = sum(block["size"] for block in segment["blocks"])
        segment["active_size"] = sum(block["size"] for block in active)
        segment["allocated_size"] = sum(block["size"] for block in allocated)
        segment["requested_size"] = sum(block["requested_size"] for block in active)
    return sorted(segments, key=lambda segment: (segment["device"], segment["address"]))


def _block(address: int, size: int, nbytes: int = 0, state: str = "inactive") -> dict[str, Any]:
    return {
        "address": address,
        "size": size,
        "requested_size": nbytes,
        "state": state,
        "frames": [],
    }
