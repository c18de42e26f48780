"""Compresses the page's data, to a size that is given. assets/data.js reads it."""

from __future__ import annotations

import base64
import json
import zlib
from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import NDArray

Data = dict[str, Any]


def pack(data: Data) -> str:
    """JSON, deflated, in base64. Arrays of integers may stand anywhere in the data."""
    text = json.dumps(data, separators=(",", ":"), default=_differences)
    return base64.b64encode(zlib.compress(text.encode(), 5)).decode()


def pack_within(nbytes: int, build: Callable[[int], Data], most: int, least: int) -> str:
    """Packs `build(count)`, lowering the count from `most` until it fits or reaches `least`."""
    count = max(most, least)
    while len(packed := pack(build(count))) > nbytes and count > least:
        count = max(int(0.85 * count * nbytes / len(packed)), least)
    return packed


def _differences(values: NDArray[np.integer]) -> Data:
    return {"differences": np.diff(values.astype(np.int64), prepend=0).tolist()}
