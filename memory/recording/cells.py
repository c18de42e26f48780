"""In a notebook, a frame's file is a temporary one. This names the cell and its text instead."""

from __future__ import annotations

import linecache
import sys
from typing import Any

_LONGEST_SOURCE = 100


def with_cell_names(owner: dict[str, Any]) -> dict[str, Any]:
    shell = getattr(sys.modules.get("IPython"), "get_ipython", lambda: None)()
    if shell is None or not owner.get("frames"):
        return owner
    return owner | {"frames": [_renamed(frame, shell) for frame in owner["frames"]]}


def _renamed(frame: dict[str, Any], shell: Any) -> dict[str, Any]:
    if (cell := shell.compile.format_code_name(frame["filename"])) is None:
        return frame
    source = linecache.getline(frame["filename"], frame["line"]).strip()[:_LONGEST_SOURCE]
    return frame | {"filename": " ".join(cell), "name": f"{frame['name']}: {source}"}
