from functools import partial
from pathlib import Path
from tempfile import mkdtemp

import pytest

from tests.support.dataset_sources import decode_and_verify


@pytest.fixture
def source(tmp_path):
    """A path without a suffix, like that of an upload."""
    return tmp_path / "source"


@pytest.fixture
def target(tmp_path):
    return Path(mkdtemp(dir=tmp_path))


@pytest.fixture
def decode_dataset(tmp_path):
    return partial(decode_and_verify, tmp_path)
