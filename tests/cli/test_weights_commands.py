"""`cil weights`, and the client's methods for backbone weights."""

from pathlib import Path

import numpy as np
import pytest
from safetensors.numpy import save_file

from cilcore import Client


@pytest.mark.slow
def test_weights_are_added_listed_and_deleted(cil, running_service):
    save_file({"weight": np.ones(3, np.float32)}, "own.safetensors")
    added = cil.run_json("weights", "add", "own.v1", "own.safetensors")
    assert added["size_bytes"] == Path("own.safetensors").stat().st_size
    assert Client().add_weights("copy", "own.safetensors") == added | {"name": "copy"}

    Client().delete_weights("copy")
    assert cil.run_json("weights", "list")["items"] == [added]
    cil("weights", "delete", "own.v1")
    assert Client().weights().empty
