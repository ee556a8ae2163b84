"""The API, `cil`, `cil run`, the client and every export return the same statistics for the same query."""

import csv
import io
import json
import re
from xml.etree import ElementTree

import pytest

import cilcore
from cilcore import Client
from tests.support.services import TOKEN
from tests.support.specs import make_tiny_spec

SPEC = make_tiny_spec(
    grid={"label_noise": [0, 0.3], "selector": ["random", "herding"], "corrector": ["none", "il2m"]},
    scenario={"base_classes": 6, "increment": 4},
    training={"batch_size": 64, "base": {"epochs": 1}, "incremental": {"epochs": 1}},
    class_orders=3,
    seeds=2,
    evaluate_on="validation",
)
del SPEC["selector"]  # Avoid the warning that the grid overrides it.
NARROW_QUERY = {"metric": "final_accuracy", "alpha": 0.01, "reference": "random+none", "level": "selector=herding"}
QUERIES = [
    {},
    NARROW_QUERY,
    NARROW_QUERY | {"condition": "label_noise=0.3", "class_order": "2"},
    {"arms": "herding+none"},
]


@pytest.fixture(scope="module")
def experiment(running_service):
    return running_service.run_experiment(SPEC)


def mask_timings(response):
    return json.loads(json.dumps(response), object_hook=lambda fields: fields | {"train_seconds": None})


def extract_svg_text(svg):
    return " ".join(" ".join(ElementTree.fromstring(svg).itertext()).split())


def assert_client_agrees(study, query, report, output_directory):
    scope = {name: value for name, value in query.items() if name != "metric"}
    paired = report["paired"]
    metric = query.get("metric")
    assert study.headline(metric, **scope) == paired["headline"]
    assert study.verdict(metric, **scope) == " ".join([paired["verdict"], *paired["caveats"]])
    for name in "paired", "tukey":
        frame = getattr(study, name)(metric, **scope)
        assert frame["meandiff"].tolist() == [pair["meandiff"] for pair in report[name]["pairs"]]
        assert frame["p_adj"].dropna().tolist() == [
            pair["p_adj"] for pair in report[name]["pairs"] if not pair["reason"]
        ]
    exported = json.loads(study.export(output_directory, "json", metric=metric or (), **scope).read_text())
    assert all(mask_timings(exported[name]) == mask_timings(report[name]) for name in report)


@pytest.mark.slow
@pytest.mark.parametrize("query", QUERIES)
def test_api_cli_client_and_exports_agree(running_service, experiment, cil, query, tmp_path):
    report = running_service.get(f"/experiments/{experiment}/report", **query)
    paired = report["paired"]
    tukey = report["tukey"]
    assert "validation" in paired["headline"]
    for name in "summary", "paired", "tukey":
        assert running_service.get(f"/experiments/{experiment}/{name}", **query) == report[name]
    selected = [(arm["condition"], arm["name"]) for arm in report["summary"]["arms"]]
    curves = running_service.get(f"/experiments/{experiment}/curves", **query)["arms"]
    assert [(arm["condition"], arm["name"]) for arm in curves] == selected
    assert len(tukey["groups"]) == len(paired["ranking"]) == len(selected)

    options = [f"--{name.replace('_', '-').replace('arms', 'arm')}={value}" for name, value in query.items()]
    assert cil.run_json("results", experiment, *options) == report
    printed = " ".join(cil("results", experiment, *options).split())
    assert all(line in printed for line in (paired["headline"], *paired["lines"], *paired["caveats"]))
    with Client(running_service.url, TOKEN) as client:
        assert_client_agrees(client.experiment(experiment), query, report, tmp_path)

    def export_text(file_format, *arguments):
        metric = [] if "metric" in query else [f"--metric={paired['metric']}"]
        return cil("export", experiment, "--format", file_format, *options, *metric, *arguments)

    means = [f"{100 * arm['mean']:.2f}" for arm in paired["ranking"]]
    latex = export_text("latex")
    markdown = export_text("markdown").replace("\\", "")
    assert all(mean in latex and mean in markdown for mean in means)
    assert re.findall(r"\\textbf\{(.*?)\}", latex) == re.findall(r"\*\*([\d.]+)\*\*", markdown) != []
    assert "validation images" in latex
    assert all(line in markdown for line in (paired["headline"], *paired["lines"]))
    for file_format in "csv", "tasks-csv":
        rows = list(csv.DictReader(io.StringIO(export_text(file_format))))
        assert {(row["condition"], row["arm"], row["evaluate_on"]) for row in rows} == {
            (*arm, "validation") for arm in selected
        }
    figures = {
        name: extract_svg_text(export_text("svg", "--figure", name)) for name in ("curves", "intervals", "tukey")
    }
    assert all("validation" in text for text in figures.values())
    assert figures["tukey"].count(" \N{MINUS SIGN} ") == len(tukey["pairs"])
    assert ("of class order 2" in figures["tukey"]) == ("class_order" in query)


@pytest.mark.slow
def test_local_study_agrees_with_the_service(running_service, experiment, cil, tmp_path):
    (tmp_path / "spec.json").write_text(json.dumps(SPEC))
    local_output = cil.run_json("run", "spec.json", "--out", "out", "--device", "cpu")
    assert mask_timings(local_output["report"]) == mask_timings(
        running_service.get(f"/experiments/{experiment}/report")
    )
    assert cil("run", "spec.json", "--out", "out", "--device", "cpu") == cil("results", experiment)
    local = cilcore.run(SPEC, out=tmp_path / "out", device="cpu", progress=False)
    for query in QUERIES:
        assert_client_agrees(local, query, running_service.get(f"/experiments/{experiment}/report", **query), tmp_path)
    effects = running_service.get(f"/experiments/{experiment}/effects")
    assert cil.run_json("results", experiment, "--effects") == effects
    assert effects["verdict"] in " ".join(cil("results", experiment, "--effects").split())
    assert local.effects()["p_adj"].tolist() == [effect["p_adj"] for effect in effects["effects"]]
