"""Converts bundles to and from one JSON document, which tests can inspect and corrupt."""

import io
import json
import zipfile

from cilcore.results import bundle_file
from cilcore.storage.files.run_directory import stream_directories


def unpack_bundle(content):
    with zipfile.ZipFile(io.BytesIO(content)) as archive:
        (study,), runs, stages, scores = ([*map(json.loads, archive.open(name))] for name in archive.namelist())
    runs = [run | {"scores": scored["tasks"]} for run, scored in zip(runs, scores, strict=True)]
    return study | {"runs": runs, "stages": {stage["key"]: stage["tasks"] for stage in stages}}


def pack_bundle(bundle):
    def encode_lines(items):
        return [json.dumps(item).encode() for item in items]

    study = {field: value for field, value in bundle.items() if field not in ("runs", "stages")}
    stages = [{"key": key, "tasks": tasks} for key, tasks in bundle["stages"].items()]
    scores = [{"tasks": run["scores"]} for run in bundle["runs"]]
    runs = [{field: value for field, value in run.items() if field != "scores"} for run in bundle["runs"]]
    return b"".join(
        bundle_file.stream_zip(*encode_lines([study]), encode_lines(runs), encode_lines(stages), encode_lines(scores))
    )


def export_bundle(api, experiment):
    return unpack_bundle(api.http.get(f"/v1/experiments/{experiment}/bundle").content)


def import_bundle(api, bundle):
    """Return the imported experiment. `bundle` is a file's content, or the result of `unpack_bundle`."""
    response = api.http.post("/v1/bundles", content=bundle if isinstance(bundle, bytes) else pack_bundle(bundle))
    assert response.status_code == 201, response.text
    return response.json()


def bundle_run_directory(directory):
    return b"".join(stream_directories([directory]))
