"""Helpers for tests of the API and its storage."""

import io
import logging
import os
import re
import secrets
from pathlib import Path

import numpy as np

from tests.support.servers import find_free_port
from tests.support.specs import make_tiny_spec

REPOSITORY = Path(__file__).parents[2]
SECRET = "not-for-logs"  # The password in the URLs of the tests' Postgres and Redis.


def make_npz_bytes(seed=0, classes=10):
    """Return a small .npz dataset in which each class is one random image plus light noise."""
    rng = np.random.default_rng(seed)
    file = io.BytesIO()
    class_images = rng.integers(30, 226, (classes, 8, 8, 3))
    arrays = {}
    for split, count in (("train", 12), ("test", 4)):
        labels = np.arange(classes).repeat(count)
        images = class_images[labels] + rng.integers(-30, 30, (len(labels), 8, 8, 3))
        arrays |= {f"x_{split}": images.astype(np.uint8), f"y_{split}": labels}
    np.savez(file, **arrays)
    return file.getvalue()


def upload_dataset(service, name, content):
    response = service.http.put(f"/v1/datasets/{name}", content=content)
    assert response.status_code == 201, response.text
    return response.json()


def snapshot_storage(service):
    """Return the row count of each table, and the paths of all files and temporary directories in CIL_HOME."""
    from sqlalchemy import func, select

    from cilcore.storage.sql import tables

    with service.database.read() as connection:
        rows = {
            name: connection.scalar(select(func.count()).select_from(table))
            for name, table in tables.metadata.tables.items()
        }
    paths = service.settings.home.rglob("*")
    return rows, {path for path in paths if (path.is_file() or path.name[0] == ".") and ".db" not in path.name}


def list_operations(app):
    """Return every `(method, path)` under /v1, including those that the OpenAPI document omits."""
    from fastapi.routing import iter_route_contexts

    routes = [route for route in iter_route_contexts(app.routes) if route.path.startswith("/v1")]
    return sorted((method, route.path) for route in routes for method in route.methods)


def request_every_route(api, authorization, experiment):
    """Return the response of each `(method, path)` to a request with the header `authorization`."""
    path_parameters = {"experiment_id": experiment, "run_id": f"{experiment}-0"}
    api.http.headers.pop("Authorization", None)
    return {
        (method, path): api.http.request(
            method,
            re.sub(r"{(\w+)[^}]*}", lambda match: path_parameters.get(match[1], "other"), path),
            json=None if method == "GET" else make_tiny_spec(),
            headers={} if authorization is None else {"Authorization": authorization},
        )
        for method, path in list_operations(api.app)
    }


class S3Server:
    """A moto server on loopback. Its objects persist across `stop` and `start`."""

    def __init__(self):
        self._port = find_free_port()
        self.bucket = f"bucket-{secrets.token_hex(4)}"
        self.environment = {
            "CIL_ARTIFACTS_URL": f"s3://{self.bucket}/cilcore",
            "AWS_ENDPOINT_URL": f"http://127.0.0.1:{self._port}",
            "AWS_ACCESS_KEY_ID": "made-up",
            "AWS_SECRET_ACCESS_KEY": SECRET,
            "AWS_DEFAULT_REGION": "us-east-1",
            "AWS_EC2_METADATA_DISABLED": "true",
            "AWS_CONFIG_FILE": os.devnull,
            "AWS_SHARED_CREDENTIALS_FILE": os.devnull,
        }
        self.start()

    def start(self):
        from moto.server import ThreadedMotoServer

        logging.getLogger("werkzeug").setLevel(logging.ERROR)
        self._server = ThreadedMotoServer("127.0.0.1", self._port, verbose=False)
        self._server.start()

    def stop(self):
        self._server.stop()

    def make_bucket(self):
        import boto3
        import s3fs

        s3fs.S3FileSystem.clear_instance_cache()  # A cached instance would use an earlier test's port.
        self._client = boto3.Session().client("s3", endpoint_url=self.environment["AWS_ENDPOINT_URL"])
        self._client.create_bucket(Bucket=self.bucket)

    def list_object_sizes(self, prefix=""):
        listing = self._client.list_objects_v2(Bucket=self.bucket, Prefix=f"cilcore/{prefix}")
        return {item["Key"]: item["Size"] for item in listing.get("Contents", [])}
