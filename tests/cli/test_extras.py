"""Errors for missing extras. `.ci/wheel` repeats these checks in environments that lack the libraries."""

import subprocess
import sys

import pytest

MAIN_WITHOUT_MODULES = (
    "import sys; sys.modules.update(dict.fromkeys(sys.argv.pop(1).split())); from cilcore.cli import main; main()"
)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("command", "missing_module", "extra"),
    [
        ("up --port 0", "torch", "all"),
        ("up --port 0 --workers 0", "fastapi", "api"),
        ("demo", "torch", "all"),
        ("api --port 0", "uvicorn", "api"),
        ("worker", "structlog", "worker"),
        ("run spec.yaml", "torch", "train"),
    ],
)
def test_missing_extra_prints_a_one_line_error(tmp_path, command, missing_module, extra):
    (tmp_path / "spec.yaml").write_text("dataset: digits")
    arguments = [sys.executable, "-c", MAIN_WITHOUT_MODULES, missing_module, *command.split()]
    result = subprocess.run(arguments, cwd=tmp_path, capture_output=True, text=True)
    (line,) = result.stderr.splitlines()
    assert result.returncode == 1
    assert line.startswith(f"error: {missing_module} ") and f"cilcore[{extra}]" in line
