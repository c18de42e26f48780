"""`device-memory build-shim`."""

import argparse
import sys

from memory import _torch_private
from memory._errors import BackendError, UnsupportedError

HELP = "compile the shims for the installed torch now, for an image"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """It takes none."""


def main(arguments: argparse.Namespace) -> int:
    import torch

    from memory._shims import shim

    print(shim.build(shim.ALLOCATOR))
    # By torch's build and not by the devices, since an image is seldom made beside one.
    has_devices = torch.backends.cuda.is_built() or _torch_private.has_xpu()
    for each in (shim.TENSORS, shim.TRACKER) if has_devices else (shim.TENSORS,):
        try:
            shim.build(each)
        except (BackendError, UnsupportedError) as error:
            print(f"memory: skipped the {each.name} shim: {error}", file=sys.stderr)
    return 0
