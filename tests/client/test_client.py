import json
import re
import subprocess
import sys
from types import SimpleNamespace

import numpy as np
import pandas as pd
import pytest

import cilcore
from cilcore import Client
from cilcore.errors import CilError, Conflict, InvalidInput, NotFound
from tests.support.running_service import DIVERGING_ARM, SPECIAL_ARM_NAMES, STUDY, write_dataset
from tests.support.services import TOKEN
from tests.support.specs import make_tiny_spec

METRIC = "average_incremental_accuracy"
STATISTICS = "summary", "curves", "ranking", "paired", "differences", "tukey", "groups"


@pytest.fixture
def client(running_service):
    with Client(running_service.url, TOKEN) as client:
        yield client


@pytest.fixture
def study(client, finished_experiment_id):
    return client.experiment(finished_experiment_id)


@pytest.mark.parametrize("page_size", [1, 3, 4, 8, 9])
def test_frames_do_not_depend_on_the_page_size(study, page_size, monkeypatch):
    expected = study.tasks()
    monkeypatch.setattr("cilcore.client.connection.PAGE_SIZE", page_size)
    pd.testing.assert_frame_equal(study.tasks(), expected)


def test_frames_agree_with_each_other_and_with_the_api(running_service, study):
    runs = study.runs()
    tasks = study.tasks()
    summary = study.summary().set_index(["metric", "arm"])
    assert (len(runs), len(tasks), list(runs.arm[:3])) == (9, 27, SPECIAL_ARM_NAMES)
    assert tasks.groupby("id").accuracy.mean()[runs.id].tolist() == pytest.approx(runs[METRIC].tolist())
    assert summary.loc[METRIC, "sd"].to_dict() == pytest.approx(runs.groupby("arm")[METRIC].std().to_dict())
    last = study.curves().query("task == 2").set_index("arm")["mean"]
    assert last.to_dict() == pytest.approx(summary.loc["final_accuracy", "mean"].to_dict())
    assert study.differences().meandiff[:3].mean() == pytest.approx(study.paired().meandiff[0])
    assert study.ranking().arm[0] == summary.loc[METRIC, "mean"].idxmax()

    tukey = study.tukey("forgetting", alpha=0.1, level="selector=random")
    response = running_service.get(
        f"/experiments/{study.id}/tukey", metric="forgetting", alpha=0.1, arms=SPECIAL_ARM_NAMES[1:]
    )
    assert (tukey.p_adj.tolist(), tukey.attrs["anova"]) == ([response["pairs"][0]["p_adj"]], response["anova"])
    assert set(study.paired(reference="a_b&c").group1) == {"a_b&c"}
    assert study.verdict() == running_service.get(f"/experiments/{study.id}/paired")["verdict"]


def test_frames_have_all_columns_before_any_result(client, study):
    unfinished = client.submit(make_tiny_spec(seeds=[11])).cancel()
    for name in ("runs", "tasks", *STATISTICS):
        assert len(getattr(unfinished, name)().columns) == len(getattr(study, name)().columns)
    assert unfinished.runs()[METRIC].dtype == unfinished.summary()["mean"].dtype == "float64"
    assert unfinished.summary().provisional.all()
    assert "provisional" in unfinished.verdict()


@pytest.mark.slow
def test_experiment_lifecycle_from_plan_to_deletion(client, running_service, tmp_path, capsys):
    spec = make_tiny_spec(class_orders=range(1, 3), seeds=np.array([4]))
    assert client.plan(spec)["runs"] == 2
    experiment = client.submit(spec)
    with pytest.raises(TimeoutError, match="queued"):
        experiment.wait(timeout=0)
    assert "No worker is running" in capsys.readouterr().err
    with pytest.raises(CilError, match="cancelled"):
        experiment.cancel().wait()
    assert experiment.retry().extend(arms=[DIVERGING_ARM], class_orders=3).status == "queued"
    running_service.drain_queue()
    with pytest.raises(CilError, match=r"3 runs.*diverges"):
        experiment.wait()
    capsys.readouterr()
    runs = experiment.wait(check=False, progress=False).runs()
    assert (runs.status.value_counts().to_dict(), capsys.readouterr().err) == ({"succeeded": 3, "failed": 3}, "")
    assert len(client.run_details(runs.id[0])["details"]) == 3
    assert experiment.logs().message[0] == "Submitted 2 runs."
    assert experiment.prune() > 0
    assert client.experiments().set_index("id").runs_failed[experiment.id] == 3
    experiment.delete()
    with pytest.raises(NotFound):
        experiment.runs()


def test_idempotency_key_deduplicates_submissions(client, finished_experiment_id, tmp_path):
    (tmp_path / "spec.json").write_text(json.dumps(STUDY))
    assert client.submit(STUDY, key="table 1").id == client.submit(str(tmp_path / "spec.json"), key="table 1").id
    with pytest.raises(Conflict):
        client.submit(make_tiny_spec(), key="table 1")


def test_export_import_and_compare(client, study, tmp_path):
    assert pd.read_csv(study.export(tmp_path))[METRIC].tolist() == pytest.approx(study.runs()[METRIC].tolist())
    table = study.export(tmp_path / "table.md", metric=["forgetting", "adaptation"], arms="a_b&c").read_text()
    assert "| Forgetting ↓ | Adaptation |" in table.splitlines()[0]
    assert table.splitlines()[2].startswith("| a\\_b\\&c | ")
    copy = client.import_results(study.export(tmp_path, "bundle"))
    pairs = client.compare(study, copy.id).paired(arms="=1+1")
    assert pairs[["group1", "group2", "meandiff"]].values.tolist() == [[f"=1+1@{study.id}", f"=1+1@{copy.id}", 0]]


def test_client_lists_datasets_methods_presets_workers_and_disk_usage(client, tmp_path):
    added = client.add_dataset("parts", write_dataset(tmp_path / "parts.npz"))
    assert client.datasets().set_index("name").loc["parts", ["train", "hash"]].tolist() == [120, added["hash"]]
    assert "herding" in set(client.methods().name)
    assert "thesis-cifar100" in set(client.presets().name)
    assert client.workers().empty
    assert client.disk()["dataset_bytes"] > 0


def test_invalid_arguments_name_their_field(client, study):
    with pytest.raises(InvalidInput) as raised:
        client.submit(make_tiny_spec(training={"base": {"lr": float("nan")}}))
    assert raised.value.field == "training.base.lr"
    with pytest.raises(InvalidInput, match=r"\bset\b") as raised:
        client.submit(make_tiny_spec(seeds={1}))
    assert raised.value.field == "spec"
    with pytest.raises(TypeError, match="'class_orders'"):
        study.paired(class_orders=1)
    with pytest.raises(InvalidInput) as raised:
        Client(token="secret\n")
    assert raised.value.field == "token"


def test_notebook_progress_bar_escapes_the_experiment_name(client, finished_experiment_id, monkeypatch):
    html_updates = []
    handle = SimpleNamespace(update=lambda content, raw: html_updates.append(content["text/html"]))
    monkeypatch.setattr("rich.console._is_jupyter", lambda: True)
    monkeypatch.setitem(sys.modules, "IPython.display", SimpleNamespace(display=lambda *_, **__: handle))
    client.submit(STUDY | {"name": "<b>"}).wait()
    assert html_updates == ['<progress value="1.000"></progress> <code>&lt;b&gt; 100% 9 of 9 runs done</code>']


@pytest.mark.slow
def test_local_run_returns_the_same_frames_as_the_service(client, study, tmp_path):
    local = cilcore.run(STUDY, out=str(tmp_path / "out"), progress=False)
    for name in STATISTICS:
        frames = (getattr(results, name)().drop(columns="train_seconds", errors="ignore") for results in (local, study))
        pd.testing.assert_frame_equal(*frames)
    pd.testing.assert_frame_equal(*(results.runs().drop(columns=["id", "train_seconds"]) for results in (local, study)))
    tables = (results.export(tmp_path / "table.tex").read_text() for results in (local, study))
    assert len({re.sub(r"[\d.]+ s\b", "", table) for table in tables}) == 1
    assert cilcore.run(STUDY, out=tmp_path / "out").tasks().equals(local.tasks()), "expected no retraining"
    for source in local.out, local.export(tmp_path, "bundle"):
        assert client.import_results(source).paired().equals(local.paired())


def test_local_run_raises_only_if_every_run_fails(tmp_path):
    spec = make_tiny_spec(arms=[{"name": "fine"}, DIVERGING_ARM])
    with pytest.warns(UserWarning, match=r"1 run.*diverges"):
        local = cilcore.run(spec, data=write_dataset(tmp_path / "parts.npz"))
    assert local.runs().status.tolist() == ["succeeded", "failed"]
    assert cilcore.open_results(local.export(tmp_path, "bundle")).runs().equals(local.runs())
    with pytest.raises(CilError, match=r"1 run.*diverges"):
        cilcore.run(make_tiny_spec(arms=[DIVERGING_ARM]))
    with pytest.raises(InvalidInput) as raised:
        cilcore.run(spec, shard=(2, 2))
    assert raised.value.field == "shard"


@pytest.mark.slow
def test_client_imports_no_optional_dependency():
    extras = "{'torch', 'fastapi', 'sqlalchemy', 'celery', 'matplotlib', 'PIL'}"
    code = f"import sys; from cilcore import Client, run; print({extras} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "set()\n"
