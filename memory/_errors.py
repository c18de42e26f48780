"""The exceptions. Each derives from the built-in that a caller would already catch.

A pickled OutOfMemoryError names this module, so it must keep its path.
"""

import copyreg
import functools
import sys
from typing import Any, Literal

Cause = Literal["limit", "fragmentation", "device"]


class Error(Exception):
    """The base of every exception that this library raises. All of them can be pickled."""


class InvalidValueError(Error, ValueError):
    """An argument has the right type and a wrong value."""


class InvalidTypeError(Error, TypeError):
    """An argument has the wrong type."""


class PlaceError(InvalidValueError):
    """A place is misspelled, or no such device is present."""


class FormatError(InvalidValueError):
    """A descriptor, trace or pickled Buffer is damaged, too large or too new."""


class FreedError(InvalidValueError):
    """A handle was used after `free()`."""


class StateError(Error, RuntimeError):
    """The call is fine, but not at this moment, such as while a Buffer sleeps."""


class NotInitializedError(StateError):
    """`memory.init()` has not run, or the table has no such slot."""


class UnsupportedError(Error, NotImplementedError):
    """This device cannot do that."""


class BackendError(Error, RuntimeError):
    """A driver or the compiler failed."""


class CorruptionError(Error, RuntimeError):
    """The debug option saw a write outside a block, or after its free."""


class OutOfMemoryError(Error, MemoryError, RuntimeError):
    """No room. Once torch is loaded, what is raised is a `torch.OutOfMemoryError` too."""

    @functools.cached_property
    def cause(self) -> Cause:
        """Why: "limit", "fragmentation" or "device".

        It is read from the message unless it is set, since a DataLoader makes its worker's error
        anew from that alone.
        """
        _, found, why = str(self).rpartition(". Cause: ")
        if found and why.startswith(("the limit", "the job's limit")):
            return "limit"
        return "fragmentation" if found and "fragmentation." in why else "device"

    def __reduce__(self) -> tuple[Any, ...]:
        return out_of_memory, (str(self), self.cause), self.__dict__


class _MadeAtRunTime(type):
    """Such a class has no name to be pickled by, and a DataLoader's worker sends the class."""


@functools.cache
def _with_torch(torch_error: type[Exception]) -> Any:
    bases = (OutOfMemoryError, torch_error)
    return _MadeAtRunTime("OutOfMemoryError", bases, {"__module__": "memory"})


def out_of_memory_class() -> Any:
    torch_error = getattr(sys.modules.get("torch"), "OutOfMemoryError", None)
    return _with_torch(torch_error) if torch_error else OutOfMemoryError


copyreg.pickle(_MadeAtRunTime, lambda _: (out_of_memory_class, ()))


def out_of_memory(message: str, cause: Cause) -> OutOfMemoryError:
    error: OutOfMemoryError = out_of_memory_class()(message)
    error.cause = cause
    return error


@functools.cache
def _with_numpy(ours: Any, array_error: Any) -> Any:
    def reduce(self: Any) -> tuple[Any, ...]:
        return _array_error, (array_error, str(self)), self.__dict__

    own = {"__init__": ours.__init__, "__str__": ours.__str__, "__reduce__": reduce}
    return _MadeAtRunTime("OutOfMemoryError", (array_error, ours), {"__module__": "memory", **own})


def _array_error(array_error: Any, message: str) -> MemoryError:
    error: MemoryError = _with_numpy(out_of_memory_class(), array_error)(message)
    return error


def explain_array_error(error: Any, message: str, cause: Cause) -> None:
    """Makes this one error of NumPy's an OutOfMemoryError as well. Its class is left alone."""
    error.args, error.cause = (f"{message} NumPy: {error}",), cause
    error.__class__ = _with_numpy(out_of_memory_class(), error.__class__)
