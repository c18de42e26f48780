"""`%load_ext memory`, and the cell magic `%%memory`."""

from __future__ import annotations

import ast
from typing import Any

import torch
from IPython.core import magic_arguments
from IPython.display import display

from memory import _lifecycle
from memory.interface import functions as api
from memory.recording.owners import GROUPINGS, check_layout


def register(shell: Any) -> None:
    parser = magic_arguments.MagicArgumentParser(prog="%%memory")
    parser.add_argument("--by", choices=GROUPINGS)
    parser.add_argument("--depth", type=int)
    parser.add_argument("--top", type=int, default=10)

    def memory(line: str, cell: str) -> Any:
        """Run the cell, and report its tensors and arrays. Options: --by, --depth and --top."""
        options = dict(vars(parser.parse_argstring(line)))
        check_layout(**options)  # now, since the cell may take long
        return _run(shell, cell, options)

    shell.register_magic_function(memory, "cell")


def _run(shell: Any, cell: str, options: dict[str, Any]) -> Any:
    blank_lines = cell[: len(cell) - len(cell.lstrip())].count("\n")
    source = "\n" * (1 + blank_lines) + shell.transform_cell(cell)  # the first is the magic's own
    file = shell.compile.cache(source, len(shell.user_ns["In"]) - 1)
    module = shell.transform_ast(ast.parse(source, file))
    last = module.body.pop() if module.body and isinstance(module.body[-1], ast.Expr) else None
    statements = shell.compile(module, file, "exec")
    value = shell.compile(
        ast.Expression(last.value if last else ast.Constant(None, lineno=1, col_offset=0)),
        file,
        "eval",
    )
    _lifecycle.init_unasked()
    with api.install(devices=torch.accelerator.is_available()), api.record(stacks=True) as trace:
        try:
            exec(statements, shell.user_ns)
            return eval(value, shell.user_ns)
        finally:
            display(trace.report(**options))
