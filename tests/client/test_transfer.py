import threading

import pytest

from cilcore import Client
from cilcore.client import transfer
from cilcore.client.connection import Connection
from cilcore.errors import NotFound
from tests.support.dataset_sources import make_image_files, write_directory
from tests.support.engine import write_synthetic_dataset
from tests.support.services import TOKEN


def test_upload_reports_the_decoding_progress(api, tmp_path, monkeypatch):
    datasets = api.app.state.service.datasets
    progress_updates = []
    reported = threading.Event()
    decode = datasets.decode_source

    def decode_slowly(source, options, progress, *arguments):
        progress(3, 40)
        reported.wait(30)
        return decode(source, options, progress, *arguments)

    def record_progress(*state):
        progress_updates.append(state)
        if state[0] == "Decoding":
            reported.set()

    monkeypatch.setattr(datasets, "decode_source", decode_slowly)
    connection = Connection("http://testserver", TOKEN)
    api.http.base_url = "http://testserver/v1"
    monkeypatch.setattr(connection, "_http", api.http)
    transfer.upload_dataset(
        connection, "own", write_synthetic_dataset(tmp_path / "own.npz", range(2)), None, record_progress
    )
    assert ("Decoding", 3, 40) in progress_updates
    assert connection.get_json("/datasets/own/progress") == {"done": 0, "total": 0}


def test_client_previews_adds_and_deletes_a_dataset_with_read_options(api, tmp_path, monkeypatch):
    directory = write_directory(tmp_path / "photos", make_image_files("art/a", "art/b", "real/a", "real/b", "x/a"))
    client = Client("http://testserver", TOKEN)
    options = {"class_level": 2, "skip": "x"}
    api.http.base_url = "http://testserver/v1"
    monkeypatch.setattr(client._connection, "_http", api.http)
    assert client.add_dataset("own", directory, preview=True, **options)["train_counts"] == [5, 5]
    with pytest.raises(NotFound):
        client.delete_dataset("own")
    assert client.add_dataset("own", directory, **options)["train_counts"] == [5, 5]
    assert client.delete_dataset("own")["freed_bytes"] > 0
