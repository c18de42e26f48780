import textwrap
from pathlib import Path

import pytest
from helpers import COMMAND, python

PREAMBLE = Path(__file__).with_name("preamble.py").read_text()


@pytest.fixture
def program(tmp_path):
    """Runs lines after those of preamble.py, under `run` if it is given options."""

    def run(body, *options, status=0, **more):
        main = 'if __name__ == "__main__":\n' + textwrap.indent(textwrap.dedent(body), "    ")
        (tmp_path / "program.py").write_text(PREAMBLE + main)
        through_run = [COMMAND, "run", *options] if options else []
        result = python(*through_run, "program.py", cwd=tmp_path, **more)
        assert result.returncode == status, result.stderr
        return result

    return run
