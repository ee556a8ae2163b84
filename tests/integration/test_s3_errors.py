"""An S3 artifact store that is unavailable, missing or denies access."""

import pytest

from cilcore.artifacts import ArtifactStore, StorageError, StoragePermissionError
from cilcore.data.dataset_store import DatasetStore
from cilcore.errors import InvalidInput
from cilcore.settings import Settings
from tests.support.deployments import SECRET, make_npz_bytes, upload_dataset
from tests.support.specs import make_tiny_spec


def test_api_returns_503_while_s3_is_unavailable(s3, api):
    experiment = api.submit(make_tiny_spec())
    s3.stop()
    for response in (
        api.http.post("/v1/experiments", json=make_tiny_spec()),
        api.http.put("/v1/datasets/custom", content=make_npz_bytes()),
    ):
        assert response.status_code == 503
        assert "artifact store" in response.json()["detail"]
    assert api.experiment(experiment)["status"] == "queued"
    s3.start()
    assert list(s3.list_object_sizes()) == ["cilcore/service-id"]
    assert list(DatasetStore(api.settings).directory.iterdir()) == []
    assert upload_dataset(api, "custom", make_npz_bytes())["name"] == "custom"


def test_a_missing_bucket_is_named(s3):
    with pytest.raises(StorageError, match=r"absent/cilcore.*CIL_ARTIFACTS_URL"):
        ArtifactStore("s3://absent/cilcore").check_access()


def test_rejected_credentials_are_not_retried(s3, monkeypatch):
    monkeypatch.setattr("moto.settings.INITIAL_NO_AUTH_ACTION_COUNT", 0)
    with pytest.raises(StoragePermissionError):
        ArtifactStore(Settings.from_environment().artifacts_url).check_access()


def test_credentials_in_the_url_are_rejected_and_redacted(s3):
    with pytest.raises(InvalidInput, match="s3://BUCKET") as error:
        ArtifactStore(f"s3://key:{SECRET}@{s3.bucket}/cilcore")
    assert error.value.field == "CIL_ARTIFACTS_URL"
    assert SECRET not in str(error.value)


def make_denial_patch(action):
    """Return `setattr` arguments that make moto deny `action` with the same response as Amazon S3."""
    from moto.s3.exceptions import S3AccessDeniedError
    from moto.s3.responses import S3Response

    def raise_access_denied(*_, **__):
        raise S3AccessDeniedError

    delete_error_xml = "<DeleteResult><Error><Key>k</Key><Code>AccessDenied</Code></Error></DeleteResult>"
    return {
        "read": (S3Response, "_key_response_get", raise_access_denied),
        "list": (S3Response, "list_objects_v2", raise_access_denied),
        "delete": (S3Response, "_bucket_response_delete_keys", lambda *_: (200, {}, delete_error_xml)),
    }[action]


@pytest.mark.parametrize("action", ["read", "list", "delete"])
def test_store_check_requires_every_permission(s3, monkeypatch, action):
    store = ArtifactStore(Settings.from_environment().artifacts_url, retry_timeout=0)
    store.check_access()
    monkeypatch.setattr(*make_denial_patch(action))
    with pytest.raises(StoragePermissionError, match="credentials"):
        store.check_access()


def test_a_failed_delete_is_an_error(s3, api, monkeypatch):
    experiment = api.run_experiment(make_tiny_spec())
    with monkeypatch.context() as patch:
        patch.setattr(*make_denial_patch("delete"))
        assert "denied" in api.post(f"/experiments/{experiment}/prune", expect=[503])["detail"]
        other = api.submit(make_tiny_spec(keep="none"))
    assert api.post(f"/experiments/{other}/prune")["files"] == 4
