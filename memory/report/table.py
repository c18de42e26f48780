"""A table of text, for the terminal and the page alike."""

from collections.abc import Sequence

import attrs

NUMERIC = (
    *("Size", "Share", "Blocks", "Free", "Total", "Held", "Per step", "Per second"),
    *("Resident", "Allocated", "Pool", "Shared", "Mapped files", "Other", "Saves"),
    *("Before", "After", "Change", "Peak", "Files"),
)


@attrs.frozen
class Table:
    """The columns whose headers are in NUMERIC are set to the right."""

    header: tuple[str, ...]
    rows: Sequence[tuple[str, ...]]
