"""What a job hands down to the processes that it starts, through their environment."""

from __future__ import annotations

import os
import site
from collections.abc import Iterable, MutableMapping

from _device_memory import ROOT
from _device_memory.startup import RECORDS, VARIABLE

_SITE = os.path.join(ROOT, "_device_memory", "site")
_SWITCH = "+"  # begins a word that is a switch of install()
Environment = MutableMapping[str, str]


def hand_down_job(
    environment: Environment, address: tuple[int, ...], records: bool = False
) -> None:
    words = [*_words(environment), ".".join(map(str, address)), *[RECORDS] * records]
    environment[VARIABLE] = " ".join(words)
    if not _is_installed() and _SITE not in (folders := _python_path(environment)):
        environment["PYTHONPATH"] = os.pathsep.join([_SITE, *folders])


def take_back_job(environment: Environment) -> None:
    environment.pop(VARIABLE, None)
    if _SITE in (folders := _python_path(environment)):
        folders.remove(_SITE)
        environment["PYTHONPATH"] = os.pathsep.join(folders)
        if not folders:
            del environment["PYTHONPATH"]


def hand_down_switches(switches: Iterable[str]) -> None:
    words = [word for word in _words(os.environ) if not word.startswith(_SWITCH)]
    words += [_SWITCH + each for each in switches]
    if words != _words(os.environ):
        os.environ[VARIABLE] = " ".join(words)


def inherited_switches() -> set[str]:
    return {word[1:] for word in _words(os.environ) if word.startswith(_SWITCH)}


def rank() -> str | None:
    found = os.environ.get("RANK", "")
    return found if found.isdecimal() and "WORLD_SIZE" in os.environ else None


def _words(environment: Environment) -> list[str]:
    return environment.get(VARIABLE, "").split()


def _python_path(environment: Environment) -> list[str]:
    text = environment.get("PYTHONPATH")
    return text.split(os.pathsep) if text else []


def _is_installed() -> bool:
    """Whether each start of this Python reads our .pth file."""
    folders = [*site.getsitepackages(), *[site.getusersitepackages()] * bool(site.ENABLE_USER_SITE)]
    return any(os.path.exists(os.path.join(each, "device-memory.pth")) for each in folders)
