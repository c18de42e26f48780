"""The options of `memory.init`, and their environment variables."""

from __future__ import annotations

import math
import os
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Literal, TypeAlias, TypedDict, TypeVar

import attrs

from memory._errors import Error, InvalidTypeError, InvalidValueError
from memory.interface.place import Place
from memory.interface.sizes import Size, format_size, parse_size

STRATEGIES = ("pool", "direct", "torch")
JOB_LEVELS = ("job_limit", "job_soft_limit")
SPILL_LIMIT = "90%"  # of a job that may spill, and has no other
_MOST_SIM_DEVICES = 256
T = TypeVar("T")


def _text(_: object, field: attrs.Attribute[str], value: object) -> None:
    if not isinstance(value, str):
        raise InvalidTypeError(f"{field.name} must be a string, got {value!r}")


def _capacity(value: Size) -> int:
    return parse_size(value, "capacity")


@attrs.frozen
class SimDevice:
    """A simulated accelerator: `SimDevice("Big", "sm_90", "80GiB")`.

    An architecture like "sm_90" or "gfx942" also sets the vendor.
    """

    name: str = attrs.field(default="Simulated device", validator=_text)
    """What `device_info` reports as its name."""
    architecture: str = attrs.field(default="sim", validator=_text)
    """What `device_info` reports as its architecture."""
    capacity: int = attrs.field(default=1 << 30, converter=_capacity, repr=format_size)
    """Its memory, as bytes or as text. The default is 1 GiB."""


def _sim_devices(value: Any) -> tuple[SimDevice, ...]:
    if isinstance(value, str) and value.strip().isdecimal() and len(value) < 10:
        value = int(value)
    if isinstance(value, bool) or not isinstance(value, int | list | tuple):
        raise InvalidTypeError(f"sim_devices must be a count or a list, got {value!r}")
    count = value if isinstance(value, int) else len(value)
    if not 0 <= count <= _MOST_SIM_DEVICES:
        raise InvalidValueError(f"sim_devices must number 0 to {_MOST_SIM_DEVICES}, got {count}")
    return (SimDevice(),) * count if isinstance(value, int) else tuple(map(_sim_device, value))


def _sim_device(value: Any) -> SimDevice:
    if isinstance(value, SimDevice):
        return value
    if isinstance(value, Mapping) and value.keys() <= attrs.fields_dict(SimDevice).keys():
        return SimDevice(**value)
    if isinstance(value, list | tuple) and len(value) <= 3:
        return SimDevice(*value)
    raise InvalidTypeError(f"a sim device has a name, architecture and capacity, got {value!r}")


def _per_place(value: Any, check: Callable[[Any], T]) -> dict[Place | None, T]:
    """The key None stands for every place."""
    if isinstance(value, str) and "=" in value:
        pairs = [item.partition("=") for item in value.split(",")]
        value = {place: setting for place, _, setting in pairs}
    if not isinstance(value, Mapping):
        return {None: check(value)}
    return {None if key is None else Place.of(key): check(item) for key, item in value.items()}


def _one_of(words: tuple[str, ...], name: str, value: Any) -> str:
    if not isinstance(value, str) or value.strip().lower() not in words:
        raise InvalidValueError(f"{name} must be one of {', '.join(words)}, got {value!r}")
    return value.strip().lower()


def _huge_pages(value: Any) -> str:
    return _one_of(("auto", "always", "never"), "huge_pages", value)


def _strategies(value: Any) -> dict[Place | None, str]:
    return _per_place(value, lambda each: _one_of(STRATEGIES, "strategy", each))


def _is_none(value: Any) -> bool:
    return value is None or (isinstance(value, str) and value.strip().lower() == "none")


def _limit(value: Any, name: str = "limit") -> Size | None:
    if _is_none(value):
        return None
    size = parse_size(value, name, lambda: 0)
    return value if isinstance(value, str) and "%" in value else size


def limits_by_place(value: Any) -> dict[Place | None, Size | None]:
    return _per_place(value, _limit)


def _job_limit(value: Any) -> Size | None:
    return _limit(value, "job_limit")


def _job_soft_limit(value: Any) -> Size | None:
    return _limit(value, "job_soft_limit")


def _seconds(value: Any) -> float | None:
    if _is_none(value):
        return None
    try:
        seconds = math.nan if isinstance(value, bool) else float(value)
    except (TypeError, ValueError, OverflowError):
        seconds = math.nan
    if not 0 <= seconds < math.inf:
        raise InvalidValueError(f"idle_seconds must be 0 or more, or None, got {value!r}")
    return seconds


def _flag(name: str, value: Any) -> bool:
    word = str(value).strip().lower()
    if word not in ("1", "true", "yes", "on", "0", "false", "no", "off"):
        raise InvalidValueError(f"{name} must be true or false, got {value!r}")
    return word in ("1", "true", "yes", "on")


def _debug(value: Any) -> bool:
    return _flag("debug", value)


def _job(value: Any) -> bool:
    return _flag("job", value)


def absolute_folder(value: Any, name: str) -> str | None:
    if value is None:
        return None
    if not isinstance(value, str | os.PathLike):
        raise InvalidTypeError(f"{name} must be a folder's path, got {value!r}")
    if not (path := os.fsdecode(value)) or "\0" in path:
        raise InvalidValueError(f"{name} must be a folder's path, got {value!r}")
    return os.path.realpath(os.path.expanduser(path))


def _disk_dir(value: Any) -> str | None:
    return absolute_folder(value, "disk_dir")


def _spill(value: Any) -> str | None:
    return absolute_folder(value, "spill")


def read_variable(name: str) -> tuple[str, str]:
    """The variable that sets something, and its text."""
    variable = f"DEVICE_MEMORY_{name.upper()}"
    return variable, os.environ.get(variable, "").strip()


_Strategy: TypeAlias = Literal["pool", "direct", "torch"]


class InitOptions(TypedDict, total=False):  # what a type checker knows of `Options`
    """These are the arguments of `memory.init`. Each overrides its environment variable.

    `strategy` and `limit` take one value for all places, or a dict such as `{"cuda": "pool",
    "cuda:1": "torch"}`, in which the most specific key wins. As a variable that is
    `DEVICE_MEMORY_LIMIT=cpu=8GiB,cuda=90%`. A bad value is an error.
    """

    strategy: _Strategy | Mapping[Any, _Strategy]
    """`"pool"` caches in our pool, `"torch"` shares torch's allocator, and `"direct"` caches
    nothing. The default is `"torch"` on torch's accelerators, and `"pool"` elsewhere.
    """
    limit: Size | Mapping[Any, Size | None] | None
    """A cap on `allocated`, as in `set_limit`. By default there is none."""
    idle_seconds: float | None
    """When idle memory of `cpu`, `shared` and `disk` goes back: 10 by default, None for never."""
    sim_devices: int | Sequence[SimDevice | Sequence[Size] | Mapping[str, Size]]
    """Simulated accelerators: a count, or a `SimDevice` for each. By default there are none."""
    debug: bool
    """Guard bytes and fill patterns, which catch stray writes. It is off by default."""
    huge_pages: Literal["auto", "always", "never"]
    """Where the host pools ask for huge pages: `"auto"`, the default, `"always"` or `"never"`."""
    job: bool
    """Follow this process and its descendants, for `job_stats`. It is off by default."""
    job_limit: Size | None
    """A cap on the host memory of that job, which it turns on. By default there is none."""
    job_soft_limit: Size | None
    """A lower level, which refuses nothing, for `past_soft_limit`. It turns the job on too."""
    disk_dir: str | os.PathLike[str] | None
    """The folder of the place `disk`. The default is that of `spill`, or else the first of
    `$TMPDIR`, `/var/tmp` and `/tmp` that is on a suitable disk.
    """
    spill: str | os.PathLike[str] | None
    """A folder for the large tensors and arrays of `install()` that do not fit the job's limit,
    which is 90% if it has none. By default nothing spills.
    """


@attrs.frozen(kw_only=True)
class Options:
    """Each field is an argument of `init`, and a variable such as DEVICE_MEMORY_IDLE_SECONDS."""

    strategy: dict[Place | None, str] = attrs.field(factory=dict, converter=_strategies)
    limit: dict[Place | None, Size | None] = attrs.field(factory=dict, converter=limits_by_place)
    idle_seconds: float | None = attrs.field(default=10.0, converter=_seconds)
    sim_devices: tuple[SimDevice, ...] = attrs.field(default=(), converter=_sim_devices)
    debug: bool = attrs.field(default=False, converter=_debug)
    huge_pages: str = attrs.field(default="auto", converter=_huge_pages)
    job: bool = attrs.field(default=False, converter=_job)
    job_limit: Size | None = attrs.field(default=None, converter=_job_limit)
    job_soft_limit: Size | None = attrs.field(default=None, converter=_job_soft_limit)
    disk_dir: str | None = attrs.field(default=None, converter=_disk_dir)
    spill: str | None = attrs.field(default=None, converter=_spill)

    @classmethod
    def from_environment(cls, given: Mapping[str, Any]) -> Options:
        """The environment's options, with `given` on top."""
        options = cls()
        for name in attrs.fields_dict(cls):
            variable, text = read_variable(name)
            try:
                options = options.updated({name: text} if text else {})
            except Error as error:
                if name not in given:
                    raise type(error)(f"{variable}={text!r}: {error}") from None
        return options.updated(given)

    def updated(self, given: Mapping[str, Any]) -> Options:
        """These options with some changed. Settings for places not named stay."""
        names = attrs.fields_dict(Options)
        for name in given.keys() - names.keys():
            raise InvalidTypeError(f"unknown option {name!r}; the options are {', '.join(names)}")
        new = attrs.evolve(self, **given)
        return attrs.evolve(
            new, strategy=_merged(self.strategy, new.strategy), limit=_merged(self.limit, new.limit)
        )


def _merged(old: dict[Place | None, T], new: dict[Place | None, T]) -> dict[Place | None, T]:
    """A new setting replaces the old ones for all the places that it covers."""
    covered = [key for key in old if None in new or (key is not None and Place(key.kind) in new)]
    return {key: value for key, value in old.items() if key not in covered} | new


def setting_for(settings: Mapping[Place | None, T], place: Place) -> T | None:
    """The most specific setting: for the device, its kind, or every place."""
    for key in (place, Place(place.kind), None):
        if key in settings:
            return settings[key]
    return None


@attrs.frozen(kw_only=True)
class Settings:
    """The options, as they apply to one place. Those that do not apply keep their defaults."""

    strategy: str
    limit: Size | None = None
    debug: bool = False
    idle_seconds: float | None = None
    huge_pages: str = "auto"
    disk_dir: str | None = None
