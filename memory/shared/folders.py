"""Which folders can hold the files of the place `disk`, and of spilled blocks."""

from __future__ import annotations

import os

from memory._errors import BackendError, InvalidValueError
from memory._native import spill
from memory._native.shared import why_not_a_disk


def check_folder(folder: str, name: str) -> None:
    """`name` is the option or flag that gave it."""
    if why := why_not_a_disk(os.fsencode(folder)):
        raise InvalidValueError(f"{name} cannot be {folder!r}: {why}")


def default_folder() -> str:
    usual = [os.environ.get("TMPDIR"), "/var/tmp", "/tmp"]
    reasons = {}
    for folder in filter(None, [os.fsdecode(spill.folder()), *usual]):
        reasons[folder] = why_not_a_disk(os.fsencode(folder))
        if not reasons[folder]:
            return os.path.realpath(folder)
    tried = " ".join(f"Not {folder!r}: {why}." for folder, why in reasons.items())
    raise BackendError(f"the place disk needs a folder; give one as init(disk_dir=...). {tried}")
