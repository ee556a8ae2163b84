"""Limits on the memory and disk space that importing a bundle can use."""

import io
import json
import tracemalloc
import zipfile

import pytest

from tests.support import bundles
from tests.support.specs import make_tiny_spec

MAX_TRACED_BYTES = 60 * 2**20


@pytest.fixture(scope="module")
def members(running_service):
    content = running_service.http.get(
        f"/v1/experiments/{running_service.run_experiment(make_tiny_spec())}/bundle"
    ).content
    with zipfile.ZipFile(io.BytesIO(content)) as archive:
        return {name: archive.read(name) for name in archive.namelist()}


def build_zip(members, compression=zipfile.ZIP_DEFLATED):
    with zipfile.ZipFile(output := io.BytesIO(), "w", compression) as archive:
        for name, content in members.items():
            archive.writestr(name, content)
    return output.getvalue()


def prepend_items(content, field, item, count):
    start = content.index(b'"%b":' % field)
    head, _, tail = content[start:].partition(b"[")
    return content[:start] + head + b"[" + b",".join([item] * count) + b"," * (not tail.startswith(b"]")) + tail


def get_validation_errors(served, content):
    initial_count = served.get("/experiments")["total"]
    tracemalloc.start()
    try:
        response = served.http.post("/v1/bundles", content=content)
        peak_bytes = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert (response.status_code, served.get("/experiments")["total"]) == (422, initial_count)
    assert peak_bytes < MAX_TRACED_BYTES
    return response.json()["detail"]


@pytest.mark.parametrize(
    ("name", "field", "item", "count"),
    [
        ("study.json", b"failed", b"[]", 1_000_000),
        ("scores.jsonl", b"tasks", b"{}", 300_000),
        ("stages.jsonl", b"loss", b"0", 1_000_000),
    ],
)
def test_a_line_with_too_many_values_is_rejected_before_it_is_parsed(
    running_service, members, name, field, item, count
):
    (error,) = get_validation_errors(
        running_service, build_zip(members | {name: prepend_items(members[name], field, item, count)})
    )
    assert error["loc"] == ["body"] and name in error["msg"]


@pytest.mark.parametrize(
    ("name", "field"), [("study.json", b"failed"), ("scores.jsonl", b"tasks"), ("stages.jsonl", b"loss")]
)
def test_a_list_of_invalid_items_reports_only_the_first(running_service, members, name, field):
    errors = get_validation_errors(
        running_service, build_zip(members | {name: prepend_items(members[name], field, b"{}", 40_000)})
    )
    assert len(errors) <= 4


def test_padding_is_rejected_when_compressed_and_accepted_when_stored(running_service, members):
    padded = members | {"study.json": members["study.json"] + b" " * 2**24}
    assert get_validation_errors(running_service, build_zip(padded))[0]["loc"] == ["body"]
    assert bundles.import_bundle(running_service, build_zip(padded, zipfile.ZIP_STORED))["status"] == "succeeded"


@pytest.mark.parametrize("compression", [zipfile.ZIP_BZIP2, zipfile.ZIP_LZMA])
def test_only_deflate_is_decompressed(running_service, members, compression):
    assert get_validation_errors(running_service, build_zip(members, compression))[0]["loc"] == ["body"]


def test_one_large_stage_cannot_be_stored_for_many_runs(running_service, members):
    bundle = bundles.unpack_bundle(build_zip(members))
    (run,) = bundle["runs"]
    bundle["spec"]["seeds"] = list(range(100))
    bundle["runs"] = [run | {"seed": seed} for seed in range(100)]
    bundle["stages"][run["base"]][0]["details"]["samples"] = "A" * 2**20
    assert get_validation_errors(running_service, bundles.pack_bundle(bundle))[0]["loc"] == ["body"]


def test_small_inconsistent_bundle_is_rejected_before_it_is_planned(running_service, members):
    study = json.loads(members["study.json"])
    study["spec"] |= {"class_orders": list(range(1, 11)), "seeds": list(range(10_000))}
    content = build_zip(members | {"study.json": json.dumps(study).encode(), "stages.jsonl": b""})
    assert get_validation_errors(running_service, content)[0]["loc"][0] == "runs"


@pytest.mark.slow
def test_a_study_whose_runs_all_failed_with_the_same_error_imports(running_service, members):
    study = json.loads(members["study.json"])
    study["spec"]["seeds"] = list(range(2_000))
    error = "RuntimeError: shapes [64, 3, 32, 32], [64, 10] differ\n" * 150
    study["failed"] = [{"arm": 0, "class_order": 0, "seed": seed, "error": error} for seed in range(2_000)]
    empty = dict.fromkeys(members, b"") | {"study.json": json.dumps(study).encode()}
    experiment = bundles.import_bundle(running_service, build_zip(empty, zipfile.ZIP_STORED))["id"]
    exported = running_service.http.get(f"/v1/experiments/{experiment}/bundle").content
    assert bundles.import_bundle(running_service, exported)["runs"]["failed"] == 2_000


def test_many_arms_on_many_classes_are_rejected_before_they_are_planned(running_service, members):
    study = json.loads(members["study.json"])
    class_count = 10_000
    (dataset,) = study["provenance"]["datasets"].values()
    (arm,) = study["spec"]["arms"]
    counts = [300] * class_count
    dataset |= {"labels": list(range(class_count)), "class_names": None, "train_counts": counts, "test_counts": counts}
    study["spec"]["arms"] = [arm | {"name": f"arm{index}"} for index in range(100)]
    content = build_zip(dict.fromkeys(members, b"") | {"study.json": json.dumps(study).encode()})
    assert get_validation_errors(running_service, content)[0]["loc"] == ["spec", "arms"]
