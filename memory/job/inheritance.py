"""What a job hands down to the Python processes that it starts, through their environment."""

from __future__ import annotations

import json
import os
from pathlib import Path
from typing import Any

_VARIABLE = "_DEVICE_MEMORY_JOB"  # startup/sitecustomize.py names it too
_STARTUP = str(Path(__file__).with_name("startup"))


def inherited() -> dict[str, Any]:
    try:
        found = json.loads(os.environ.get(_VARIABLE, "{}"))
    except ValueError:
        return {}
    return found if isinstance(found, dict) else {}


def hand_down(**settings: Any) -> None:
    os.environ[_VARIABLE] = json.dumps(inherited() | settings)
    if _STARTUP not in _python_path():
        os.environ["PYTHONPATH"] = os.pathsep.join([_STARTUP, *_python_path()])


def hand_down_nothing() -> None:
    os.environ.pop(_VARIABLE, None)
    if _STARTUP in (folders := _python_path()):
        folders.remove(_STARTUP)
        os.environ["PYTHONPATH"] = os.pathsep.join(folders)
        if not folders:
            del os.environ["PYTHONPATH"]


def _python_path() -> list[str]:
    text = os.environ.get("PYTHONPATH")
    return text.split(os.pathsep) if text else []
