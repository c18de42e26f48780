"""Sizes as people write and read them."""

import re
from collections.abc import Callable, Mapping
from fractions import Fraction
from typing import Any, TypeAlias

from memory._errors import InvalidValueError
from memory._native.checks import check_size

Size: TypeAlias = int | str
Budget: TypeAlias = Size | Mapping[Any, Size | None] | None  # for every place, or by place

_TEXT = re.compile(r"([0-9]{1,30}(?:\.[0-9]{1,30})?|\.[0-9]{1,30})\s*([a-z%]*)")
_UNITS = {"": 1, "b": 1}
for _power, _prefix in enumerate("kmgtp", start=1):
    _UNITS |= {f"{_prefix}b": 1000**_power}
    _UNITS |= {f"{_prefix}ib": 1024**_power, f"{_prefix}i": 1024**_power}


def parse_size(value: Size, name: str, total: Callable[[], int] | None = None) -> int:
    """Bytes, from an integer or text. `total` gives what a percentage is taken of."""
    if not isinstance(value, str):
        return check_size(value, name)
    match = _TEXT.fullmatch(value.strip().lower())
    if match and match[2] == "%" and total is not None:
        if Fraction(match[1]) > 100:
            raise InvalidValueError(f"{name} cannot be over 100%, got {value!r}")
        return int(Fraction(match[1]) * total() / 100)
    if match is None or match[2] not in _UNITS:
        forms = "1024, '512 MB' (10**6 each), '8GiB' (2**30 each)" + (", '50%'" if total else "")
        raise InvalidValueError(f"{name} must be a size like {forms}, got {value!r}")
    size = Fraction(match[1]) * _UNITS[match[2]]
    if size >= 2**63 or (size.denominator != 1 and _UNITS[match[2]] == 1):
        raise InvalidValueError(f"{name} must be whole bytes, below 2**63, got {value!r}")
    return int(size)


def format_size(nbytes: int) -> str:
    """Bytes as people read them: `memory.format_size(3 << 20) == "3.00 MiB"`."""
    power = min((abs(nbytes).bit_length() - 1) // 10, 6)
    if power < 1:
        return f"{nbytes} B"
    return f"{nbytes / 1024**power:.2f} {'KMGTPE'[power - 1]}iB"
