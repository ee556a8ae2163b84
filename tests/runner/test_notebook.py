"""A method that is defined in a cell of IPython."""

import json
import subprocess
import sys

import pytest

from tests.support.specs import make_tiny_spec

METHOD_CELL = """
@method("from_cell")
class FromCell(Method):
    def loss(self, batch):
        batch.log_scalar("weight", {weight} * SCALE)
        return super().loss(batch)
"""
RUN_CELL = "values.append(float(cilcore.run(spec, out='out', replace=True, progress=False).scalars().value[0]))"
SHELL_SCRIPT = """
import json, sys
from IPython.core.interactiveshell import InteractiveShell
for cell in json.loads(sys.argv[1]):
    InteractiveShell.instance().run_cell(cell, store_history=True).raise_error()
"""


@pytest.mark.slow
def test_a_method_from_a_cell_runs_and_an_edit_retrains_it(tmp_path, monkeypatch):
    monkeypatch.setenv("IPYTHONDIR", str(tmp_path))
    cells = [
        "import cilcore\nfrom cilcore.learn.parts import Method, method",
        f"spec = {make_tiny_spec(method='from_cell')}\nvalues = []\nSCALE = 1",
        *(METHOD_CELL.format(weight=1), RUN_CELL, METHOD_CELL.format(weight=2), RUN_CELL, "SCALE = 3", RUN_CELL),
        *("@method('from_cell')\nclass NoFunctions(Method):\n    pass", "cilcore.run(spec, progress=False);"),
        "print(values)",
    ]
    command = [sys.executable, "-c", SHELL_SCRIPT, json.dumps(cells)]
    process = subprocess.run(command, capture_output=True, text=True, cwd=tmp_path)
    assert process.stdout.splitlines()[-1] == "[1.0, 2.0, 6.0]", process.stdout + process.stderr
