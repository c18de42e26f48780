"""Does the work of device-memory.pth where the library lies on PYTHONPATH, and is not installed.

A job then puts this folder on PYTHONPATH too. Any Python may get here, so this is plain code.
"""

import os
import sys

_HERE = os.path.dirname(os.path.abspath(__file__))

sys.path[:] = [folder for folder in sys.path if os.path.abspath(folder) != _HERE]
if tuple(sys.version_info) >= (3, 11):
    sys.path.append(os.path.dirname(os.path.dirname(_HERE)))
    try:
        from _device_memory import startup
    finally:
        sys.path.pop()
    startup.start()

# The one that this has hidden takes its place.
_own = sys.modules.pop(__name__)
try:
    __import__(__name__)
except ImportError as error:
    if getattr(error, "name", __name__) != __name__:
        raise
finally:
    sys.modules.setdefault(__name__, _own)
