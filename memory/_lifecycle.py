"""Filling and emptying the table."""

from typing import Any, Unpack

from memory._errors import NotInitializedError
from memory._forks import no_fork
from memory.interface.options import InitOptions
from memory.interface.table import table_lock, utils


def init(**options: Unpack[InitOptions]) -> None:
    """Fill the table with the standard implementation: `memory.init(limit={"cpu": "8GiB"})`.

    A bare repeat does nothing. Later options apply, unless they would change a place that is
    already in use, which raises StateError. The options are `strategy`, `limit`, `idle_seconds`,
    `huge_pages`, `sim_devices`, `debug`, `job`, `job_limit`, `job_soft_limit`, `disk_dir` and
    `spill`.
    """
    with table_lock():
        if not utils.initialized:
            with no_fork():
                from memory.bootstrap import standard_methods

            utils.init(standard_methods(options))
        elif options:
            if utils.methods.configure is None:
                raise NotInitializedError(
                    f"init() cannot apply {', '.join(options)}: a framework has filled the method "
                    "table, and left its slot 'configure' empty"
                )
            utils.configure(**options)


def is_initialized() -> bool:
    """Whether the table is filled: `if not memory.is_initialized(): memory.init(limit="8GiB")`."""
    return utils.initialized


def init_unasked(**options: Any) -> None:
    """For a program that has not asked for it yet, and whose own `init` must still succeed."""
    with table_lock():
        if not utils.initialized:
            with no_fork():
                from memory.bootstrap import standard_methods

            utils.init(standard_methods(options, unasked=True))


def shutdown() -> None:
    """Empty the table, undo `install` and give the caches back. What is held stays valid."""
    with table_lock():
        if utils.initialized:
            close = utils.methods.close
            utils._fill(None)
            if close is not None:
                close()
