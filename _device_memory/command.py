"""The command `device-memory`."""

import importlib.util
import sys

from _device_memory import joining
from _device_memory.own_modules import own_modules


def main() -> int:
    joining.stay_out()
    with own_modules:  # since PYTHONPATH may lead to others
        if sys.argv[1:2] == ["run"] and "memory" not in sys.modules:
            # The supervisor needs none of the library's interface, which takes 0.1 s to load.
            spec = importlib.util.find_spec("memory")
            assert spec is not None
            sys.modules["memory"] = importlib.util.module_from_spec(spec)
        from memory import cli

        return cli.main()
