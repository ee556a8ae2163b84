"""A run that any release stored exports a resumable model. A model file of format 1 reports that it is not one."""

import numpy as np
import pytest

from cilcore.errors import InvalidInput
from cilcore.learn.model import Model
from tests.support.engine import write_synthetic_dataset
from tests.support.release_archives import ARCHIVES, extract_archive


@pytest.mark.slow
@pytest.mark.parametrize("archive", ARCHIVES)
def test_model_of_a_stored_run_learns_new_classes(archive, tmp_path, request):
    expected = extract_archive(archive, tmp_path)
    api = request.getfixturevalue("api")
    plain, with_notes = (f"/runs/{run['id']}/model?resumable=true" for run in api.runs(expected["kept"])[:2])
    (tmp_path / "again").write_bytes(api.http.get(f"/v1{plain}").content)
    model = Model(tmp_path / "again")
    new = write_synthetic_dataset(tmp_path / "new.npz", [*range(20)], size=6, shape=model.card.shape)
    arrays = {name: values[-2 * (6 if "train" in name else 4) :] for name, values in np.load(new).items()}
    np.savez(new, **arrays)
    step = model.learn(new, test=tmp_path / "own.npz").card.steps[-1]
    assert (step.added, step.old.before) == (["18", "19"], model.card.accuracy)
    response = api.http.get(f"/v1{with_notes}")
    if (resumable := tmp_path / "resumable.safetensors").exists():
        assert (response.status_code, Model(resumable).learn(new).card.steps[-1].added) == (200, ["18", "19"])
    else:
        assert (response.status_code, "notes were not kept" in response.text) == (409, True)
        with pytest.raises(InvalidInput, match=r"0\.2\.0"):
            Model(tmp_path / "model.safetensors").learn(new)
