"""Record what this version stores, for later versions to open: `python -m tests.upgrades.record_home [SUFFIX]`."""

import json
import os
import sys
import tarfile
import tempfile
from pathlib import Path

import numpy as np

from cilcore import __version__
from cilcore.learn.model import Model
from tests.support.dataset_sources import make_image_files, write_zip
from tests.support.engine import run_spec, write_synthetic_dataset
from tests.support.release_archives import ARCHIVE_DIRECTORY
from tests.support.services import TOKEN, InProcessService
from tests.support.specs import make_tiny_spec

PLAIN = make_tiny_spec(dataset="own", scenario={"increment": 2}, keep="none")
SPEC = PLAIN | {"grid": {"corrector": ["none", "il2m"]}, "keep": "final"}
PHOTOS = PLAIN | {
    "dataset": "photos",
    "scenario": {"kind": "domain"},
    "training": PLAIN["training"] | {"augment": "resized_crop_flip"},
}
STUDIES = {
    "zero-noise": PLAIN | {"noise": {"variance": 0}},
    "reals": PLAIN | {"replay": "reals", "scenario": {"increment": 2, "tasks": 2}},
    "noise-grid": PLAIN | {"grid": {"noise.variance": [0, 0.5], "corrector": ["none", "nme"]}, "class_orders": 3},
    "two-scenarios": PLAIN | {"arms": [{"name": "ones", "scenario": {"increment": 1}}, {"name": "twos"}]},
    "additions": PLAIN | {"method": "ewc", "prediction": {"mirror": True}, "metrics": ["calibration_error"]},
    "tuned": PLAIN | {"arms": [{"search": {"training.incremental.lr": [0.01, 0.1]}}], "tuning": {"trials": 2}},
    "settled": PLAIN | {"grid": {"corrector": ["none", "nme"]}, "class_orders": {"until": "settled", "max": 6}},
    "few-shot": PLAIN | {"method": "teen", "scenario": {"increment": 2, "shots": 2}, "metrics": ["harmonic_accuracy"]},
    "long-tailed": PLAIN | {"scenario": {"increment": 2, "imbalance": {"ratio": 0.5}}, "memory": {"bytes": 10**6}},
    "domains": PHOTOS,
}
TIMM = {"kind": "timm", "name": "test_convnext", "pretrained": False, "size": 64}
MODELS = {
    "lucir": {"method": "lucir"},
    "der": {"method": "der"},
    "timm": {"network": TIMM},
    "frozen-timm": {"network": TIMM | {"frozen": True}},
    "podnet": {"method": "podnet"},
    "inflora": {"method": "inflora", "network": TIMM | {"name": "test_vit", "size": 16}},
}
UNFINISHED = PHOTOS | {"seeds": [3]}


def record_home(directory):
    os.environ.update(
        CIL_HOME=str(directory / "home"), CIL_TOKEN=TOKEN, CIL_BROKER_URL="memory://", CIL_DATABASE_URL=""
    )
    service = InProcessService()
    data = write_synthetic_dataset(directory / "own.npz", ["ant", "bee", "cat", "dog"], 8)
    service.http.put("/v1/datasets/own", content=data.read_bytes()).raise_for_status()
    photo_files = make_image_files("day/ant", "day/bee", "night/ant", "night/bee", count=5, shape=(8, 12, 3))
    photos = write_zip(directory / "photos.zip", photo_files)
    service.http.put("/v1/datasets/photos?domain_level=1", content=photos.read_bytes()).raise_for_status()
    retained_experiment = service.run_experiment(SPEC)
    failed = service.run_experiment(PLAIN | {"grid": {"training.incremental.lr": [0.01, 1e30]}, "seeds": [1]})
    cancelled = service.submit(SPEC | {"seeds": [2]})
    service.post(f"/experiments/{cancelled}/cancel")
    run_spec(SPEC | {"keep": "none"}, out=directory / "out")

    run_id = service.runs(retained_experiment)[1]["id"]
    (directory / "bundle").write_bytes(service.http.get(f"/v1/experiments/{retained_experiment}/bundle").content)
    (directory / "model.safetensors").write_bytes(service.http.get(f"/v1/runs/{run_id}/model").content)
    (directory / "resumable.safetensors").write_bytes(
        service.http.get(f"/v1/runs/{run_id}/model?resumable=true").content
    )
    paths = [
        f"/experiments/{experiment}{part}"
        for experiment in (retained_experiment, failed, cancelled)
        for part in ("", "/runs", "/logs")
    ]
    expected = {
        "kept": retained_experiment,
        "run": run_id,
        "tokens": [
            service.post(*request)["token"]
            for request in [("/tokens", {"name": "a"}), (f"/experiments/{retained_experiment}/share",)]
        ],
        "studies": {name: _record_study(service, spec, directory / name) for name, spec in STUDIES.items()},
        "scores": {
            name: _record_model(service, fields, directory / f"{name}.safetensors") for name, fields in MODELS.items()
        },
        "unfinished": _record_unfinished_study(service),
        "answers": {path: service.get(path) for path in [*paths, f"/runs/{run_id}"]},
    }
    (directory / "expected.json").write_text(json.dumps(expected))
    service.database.engine.dispose()


def _record_study(service, spec, output_directory):
    experiment = service.run_experiment(spec)
    run_spec(spec, out=output_directory)
    output_directory.with_suffix(".bundle").write_bytes(
        service.http.get(f"/v1/experiments/{experiment}/bundle").content
    )
    return {"id": experiment, "spec": spec, "runs": service.runs(experiment)}


def _record_model(service, fields, file):
    experiment = service.run_experiment(PLAIN | {"keep": "final"} | fields)
    assert not (error := service.runs(experiment)[0]["error"]), error
    file.write_bytes(service.http.get(f"/v1/runs/{experiment}-0/model").content)
    service.request_json("DELETE", f"/experiments/{experiment}", expect=[204])
    return Model(file).scores(np.load(file.with_name("own.npz"))["x_test"]).tolist()


def _record_unfinished_study(service):
    """Record a study whose base is trained and whose trajectory is still queued."""
    experiment = service.submit(UNFINISHED)
    (device, job_store) = service.create_worker()
    job_store.on_job_completed = lambda: setattr(job_store, "closed", True)
    device.drain_queue(job_store)
    return {"id": experiment, "spec": UNFINISHED}


if __name__ == "__main__":
    name = "".join([__version__, *sys.argv[1:], ".tar.xz"])
    with tempfile.TemporaryDirectory() as temporary_directory:
        record_home(Path(temporary_directory))
        with tarfile.open(ARCHIVE_DIRECTORY / name, "x:xz") as archive:
            archive.add(
                temporary_directory,
                ".",
                filter=lambda member: member.replace(uid=0, gid=0, uname="", gname="", deep=False),
            )
