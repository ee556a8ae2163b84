import csv
import io
import re
import subprocess
import sys
from xml.etree import ElementTree

import pytest

from cilcore.export.formats import FILE_TYPES
from cilcore.storage.sql.results import reading
from tests.support.running_service import SPECIAL_ARM_NAMES
from tests.support.specs import make_tiny_spec


@pytest.fixture
def export(running_service, finished_experiment_id):
    def get_export(file_format, experiment=finished_experiment_id, **params):
        response = running_service.http.get(
            f"/v1/experiments/{experiment}/export", params={"format": file_format, **params}
        )
        assert response.status_code == 200, response.text
        return response

    return get_export


def parse_rows(response):
    return list(csv.DictReader(io.StringIO(response.text)))


@pytest.mark.parametrize("file_format", FILE_TYPES)
def test_every_format_is_an_attachment_with_a_safe_name(export, finished_experiment_id, file_format):
    headers = export(file_format).headers
    name = rf"red-odd-name-{finished_experiment_id}(-curves)?{re.escape(FILE_TYPES[file_format].suffix)}"
    assert re.fullmatch(f'attachment; filename="{name}"', headers["content-disposition"])
    assert headers["content-type"].startswith(FILE_TYPES[file_format].media_type)


def test_a_study_without_results_exports_all_but_figures(running_service, export):
    waiting = running_service.submit(make_tiny_spec(name="研究", seeds=[5]))
    running_service.post(f"/experiments/{waiting}/cancel")
    assert all(export(file_format, waiting).content for file_format in FILE_TYPES.keys() - {"svg", "pdf"})
    (error,) = running_service.request_json("GET", f"/experiments/{waiting}/export", expect=[422], format="svg")[
        "detail"
    ]
    assert error["loc"] == ["figure"]
    assert [row["status"] for row in parse_rows(export("csv", waiting))] == ["cancelled"]


def test_csv_and_json_contain_every_run_across_batches(running_service, finished_experiment_id, export, monkeypatch):
    monkeypatch.setattr(reading, "BATCH_SIZE", 2)
    monkeypatch.setattr(reading, "BATCH_SIZE_WITH_TASKS", 2)
    runs = running_service.runs(finished_experiment_id)
    assert [float(row["forgetting"]) for row in parse_rows(export("csv"))] == [
        run["metrics"]["forgetting"] for run in runs
    ]
    accuracies = [task["accuracy"] for run in runs for task in run["tasks"]]
    assert [float(row["accuracy"]) for row in parse_rows(export("tasks-csv"))] == accuracies
    assert {row["arm"] for row in parse_rows(export("csv", level="selector=none"))} == {"'=1+1"}
    document = export("json", metric="forgetting").json()
    assert document["runs"] == runs
    assert document["paired"] == running_service.get(
        f"/experiments/{finished_experiment_id}/paired", metric="forgetting"
    )


def test_table_contains_the_requested_metrics(running_service, finished_experiment_id, export):
    table = export("markdown", metric="final_accuracy").text
    first = running_service.get(f"/experiments/{finished_experiment_id}/paired", metric="final_accuracy")["ranking"][0]
    assert table.startswith("| Method (Digits B4 Inc3) | Last | Trainable | Storage | FLOPs |")
    assert f"| **{100 * first['mean']:.2f}** ± {100 * first['sd']:.2f} |" in table
    assert "| Avg. | Last | Forgetting ↓ |" in export("markdown").text
    assert r"\begin{table*}" in export("latex", columns=2).text


def test_svg_export_renders_each_figure_type(export):
    def extract_texts(**params):
        return set(ElementTree.fromstring(export("svg", **params).content).itertext())

    assert set(SPECIAL_ARM_NAMES) <= extract_texts()
    assert {"a_b&c \N{MINUS SIGN} =1+1", "Difference in forgetting (points)"} <= extract_texts(
        figure="intervals", metric="forgetting"
    )
    assert any("Tukey HSD" in text for text in extract_texts(figure="tukey"))


@pytest.mark.parametrize("field", ["format", "metric", "figure", "columns", "arms", "level", "condition", "reference"])
def test_invalid_parameter_is_rejected(running_service, finished_experiment_id, field):
    response = running_service.request_json(
        "GET", f"/experiments/{finished_experiment_id}/export", expect=[422], **{field: "nope"}
    )
    assert response["detail"][0]["loc"][0] == field


@pytest.mark.slow
def test_the_api_starts_without_matplotlib_or_pandas():
    code = "import sys, cilcore_api.app; print({'matplotlib', 'pandas'} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "set()\n"
