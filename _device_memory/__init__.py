"""The entry points of device-memory: the command, the pytest plugin, and Python's start-up.

They stand outside the package `memory`, since a project may have a module of that name, and none
may depend on `import memory` finding ours.
"""

import os

ROOT = os.path.dirname(os.path.dirname(os.path.realpath(__file__)))  # which holds our `memory`
