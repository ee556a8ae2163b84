import sys
import textwrap

import pytest

HEADER = "import math\nimport torch\nfrom torch import nn\nfrom cilcore.learn.parts import *\n"


@pytest.fixture
def no_entry_points(monkeypatch):
    """Skip the scan of the installed packages that every study and every `Model` starts with."""
    monkeypatch.setattr("cilcore.learn.plugins.loading.entry_points", lambda group: ())


@pytest.fixture
def run_short_plugin_check(monkeypatch):
    """Return `check_plugin` with 4 images per class and two batches per epoch."""
    from cilcore.runner import check

    monkeypatch.setattr(check, "IMAGES_PER_CLASS", 4)
    training = {"batch_size": 4, "base": {"epochs": 1}, "incremental": {"epochs": 2}}
    return lambda file: check.check_plugin(file, {"training": training})


@pytest.fixture
def write_plugin(tmp_path, monkeypatch):
    """Return a function that writes a plug-in file. Its components are unregistered after the test."""
    from cilcore.learn.plugins import registry  # It imports torch, which many tests do not need.

    registry.load_builtins()
    monkeypatch.setattr(registry, "REGISTERED", dict(registry.REGISTERED))
    monkeypatch.setattr(sys, "path", list(sys.path))

    def write_source(code, preamble=""):
        (tmp_path / "random.py").write_text(f"{HEADER}{preamble}\n{textwrap.dedent(code)}")
        return [tmp_path / "random.py"]

    return write_source
