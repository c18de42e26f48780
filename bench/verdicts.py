"""Runs the corpus, and scores the report's verdicts beside memray's."""

import argparse
import ast
import json
import os
import re
import subprocess
import sys
import tempfile
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple

CORPUS = Path(__file__).resolve().parent / "corpus"
MEMORY = Path(sys.executable).with_name("device-memory")
LEAST_FOR_MEMRAY = 6 << 20  # as the report asks of a line's Python objects


class Program(NamedTuple):
    file: Path
    name: str
    answer: str | None  # the start of the right line's name, or a process's name


def programs():
    for file in (CORPUS / "leaks.py", CORPUS / "healthy.py"):
        lines = file.read_text().splitlines()
        for node in ast.parse(file.read_text()).body:
            if isinstance(node, ast.FunctionDef) and not node.name.startswith("_"):
                answer = None
                for number in range(node.lineno, node.end_lineno + 1):
                    if found := re.search(r"# (?:leak|process: (\w+))$", lines[number - 1]):
                        answer = found[1] or f"{file}:{number} "
                yield Program(file, node.name, answer)


def call(*command, folder):
    environment = os.environ | {"OMP_NUM_THREADS": "1"}
    return subprocess.run(
        command, cwd=folder, env=environment, capture_output=True, text=True, check=True
    ).stdout


def our_findings(program, folder):
    """The largest comes first."""
    trace = f"{program.name}.pickle"
    call(MEMORY, "run", "--record", trace, program.file, program.name, folder=folder)
    rows = json.loads(call(MEMORY, "report", trace, "--json", folder=folder))
    found = [each | {"process": row["process"]} for row in rows for each in row["growth"]]
    return sorted(found, key=lambda each: -each["bytes"])


def ours(program, folder):
    found = our_findings(program, folder)
    return found and (found[0]["process"] if found[0]["name"] == "(no line)" else found[0]["name"])


def memrays(program, folder):
    """It gives no verdict. This takes the program's line that its report of leaks has first."""
    import memray

    options = ["-q", "--follow-fork", "--trace-python-allocators"]
    if not re.search("worker|pool", program.name):  # a fork would leave an empty file
        options.append("--aggregate")
    command = sys.executable, "-m", "memray", "run", *options, "-o", f"{program.name}.bin"
    call(*command, program.file, program.name, folder=folder)
    sizes = Counter()
    for path in Path(folder).glob(f"{program.name}.bin*"):
        for each in memray.FileReader(path).get_leaked_allocation_records(merge_threads=True):
            for function, file, line in each.stack_trace():
                if file.startswith("<frozen importlib"):
                    break
                if file.startswith(str(CORPUS)):
                    sizes[f"{file}:{line} in {function}"] += each.size
                    break
        path.unlink()
    name, nbytes = (sizes.most_common(1) or [(None, 0)])[0]
    return name if program.answer or nbytes >= LEAST_FOR_MEMRAY else None


def is_right(program, first):
    return bool(first and first.startswith(program.answer)) if program.answer else not first


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", default="", help="the programs whose names match this pattern")
    parser.add_argument(
        "--tools", nargs="+", default=["ours", "memray"], choices=["ours", "memray"]
    )
    parser.add_argument("--keep", metavar="DIR", help="leave the traces there")
    parser.add_argument("--jobs", type=int, default=1, help="programs at a time")
    arguments, met = parser.parse_args(), True
    chosen = [each for each in programs() if re.search(arguments.only, each.name)]
    with tempfile.TemporaryDirectory() as temporary, ThreadPoolExecutor(arguments.jobs) as threads:
        folder = arguments.keep or temporary
        build = "import common; common.native('native.so'); common.native('helper')"
        call(
            sys.executable,
            "-c",
            f"import sys; sys.path.append({str(CORPUS)!r}); {build}",
            folder=folder,
        )
        for tool in arguments.tools:
            judge, right, count = {"ours": ours, "memray": memrays}[tool], Counter(), Counter()
            firsts = threads.map(judge, chosen, [folder] * len(chosen))
            for program, first in zip(chosen, firsts, strict=True):
                count[bool(program.answer)] += 1
                right[bool(program.answer)] += is_right(program, first)
                if not is_right(program, first):
                    print(f"{tool} on {program.name}: {first or 'no finding'}", flush=True)
            false = count[False] - right[False]
            print(
                f"{tool}: the first finding is right for {right[True]} of {count[True]} leaks, and "
                f"{false} of {count[False]} healthy programs have a finding",
                flush=True,
            )
            met &= tool != "ours" or (right[True] >= 0.95 * count[True] and not false)
    return not met


if __name__ == "__main__":
    sys.exit(main())
