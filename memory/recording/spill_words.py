"""What a job has spilled, in words, for `run` and for the report."""

from __future__ import annotations

from typing import Any

from memory.interface.sizes import format_size
from memory.recording.owners import as_text


def describe_spill(spill: dict[str, Any]) -> str:
    """It takes the fields of SpillStats."""
    size = {key: format_size(spill[key]) for key in ("peak", "total", "read", "written")}
    return (
        f"spilled {size['total']} to {as_text(spill['folder'])}, at most {size['peak']} at once; "
        f"since the first, the job read {size['read']} from disks and wrote {size['written']}"
    )
