"""How records print: as text in a terminal, and as a table in a notebook."""

from collections.abc import Mapping
from typing import Any

from memory._forks import no_fork
from memory.interface.place import Place
from memory.interface.sizes import format_size

# In every record, the fields of these names are bytes.
_SIZES = frozenset(
    {
        *("allocated", "allocated_peak", "reserved", "reserved_peak", "cached", "limit", "rss"),
        *("torch_allocated", "torch_reserved", "free", "total", "total_memory", "current", "peak"),
        *("requested", "resident", "pool", "shared", "mapped_files", "other", "arrow", "used"),
        *("largest_files", "read", "written", "lines"),
    }
)
_WIDTH = 100


def as_text(record: object, fields: Mapping[str, Any]) -> str:
    """On one line if that fits, and otherwise a line for each field."""
    items = [f"{name}={_text(value, name in _SIZES)}" for name, value in fields.items()]
    return _enclosed(f"{type(record).__name__}(", items, ")")


def _enclosed(start: str, items: list[str], end: str) -> str:
    line = start + ", ".join(items) + end
    if len(line) <= _WIDTH and "\n" not in line:
        return line
    body = "".join(f"\n{item}," for item in items).replace("\n", "\n    ")
    return f"{start}{body}\n{end}"


def _text(value: object, is_size: bool) -> str:
    if isinstance(value, dict):
        return _enclosed("{", [f"{k!r}: {_text(v, is_size)}" for k, v in value.items()], "}")
    if isinstance(value, tuple):
        return _enclosed("(", [_text(each, is_size) for each in value], ")")
    if is_size and isinstance(value, int):
        return format_size(value)
    return str(value) if isinstance(value, Place) else repr(value)


def escape(text: str) -> str:
    with no_fork():
        import html  # late, for its table of entities

    return html.escape(text)


def as_html(record: object, fields: Mapping[str, Any]) -> str:
    return _table(fields, type(record).__name__, False)


def _table(fields: Mapping[Any, Any], caption: str, all_sizes: bool) -> str:
    rows = "".join(
        f"<tr><th>{escape(str(name))}</th><td>{_html(value, all_sizes or name in _SIZES)}</td></tr>"
        for name, value in fields.items()
    )
    return f"<table><caption>{escape(caption)}</caption>{rows}</table>"


def _html(value: Any, is_size: bool) -> str:
    if hasattr(value, "_repr_html_"):
        return str(value._repr_html_())
    if isinstance(value, dict):
        return _table(value, "", is_size)
    if isinstance(value, tuple) and any(hasattr(each, "_repr_html_") for each in value):
        return "".join(_html(each, is_size) for each in value)
    return escape(value if isinstance(value, str) else _text(value, is_size))
