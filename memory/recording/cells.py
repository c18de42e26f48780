"""In a notebook, a frame's file is a temporary one. This has stacks name the cell and its text."""

from __future__ import annotations

import ast
import linecache
import sys
from typing import Any

from memory._native.record import name_cell
from memory.recording.owners import as_text

_LONGEST_SOURCE = 100


def follow() -> None:
    """The cells so far, and all that come. It needs a running IPython that names its cells."""
    shell = getattr(sys.modules.get("IPython"), "get_ipython", lambda: None)()
    if shell is None or not hasattr(shell.compile, "format_code_name"):
        return
    if not any(isinstance(each, _Namer) for each in shell.ast_transformers):
        namer = _Namer(shell.compile)
        namer.name_new_cells()
        shell.ast_transformers.append(namer)


class _Namer(ast.NodeTransformer):
    """It changes no code. A transformer is what IPython calls once a cell has its file, and before
    that runs."""

    def __init__(self, compiler: Any) -> None:
        self._compiler = compiler
        self._names: dict[str, str] = {}  # by file, which two cells with one text share

    def visit(self, node: ast.AST) -> ast.AST:
        self.name_new_cells()
        return node

    def name_new_cells(self) -> None:
        for file in list(linecache.cache):
            name = " ".join(self._compiler.format_code_name(file) or ())
            if name and self._names.get(file) != name:
                self._names[file] = name
                lines = linecache.getlines(file)
                name_cell(file, name, [as_text(each.strip(), _LONGEST_SOURCE) for each in lines])
