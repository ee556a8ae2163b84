"""The commands that connect to a service."""

import json
import os
import re
import subprocess
import sys
import threading
from http.server import HTTPServer, SimpleHTTPRequestHandler
from pathlib import Path

import pytest

from cilcore.storage.sql import events
from tests.support.running_service import DIVERGING_ARM, SPECIAL_ARM_NAMES, STUDY, write_dataset
from tests.support.servers import find_free_port
from tests.support.services import CIL_COMMAND, TOKEN
from tests.support.specs import make_tiny_spec

ESCAPED_NAME = STUDY["name"].replace("\u202e", r"\u202e")
COMMANDS_WITH_ID = ["status", "watch", "logs", "results", "cancel", "retry", "delete", "export", "prune", "link"]


def write_spec(spec):
    Path("spec.json").write_text(json.dumps(spec))
    return "spec.json"


def fetch_log_messages(cil, experiment_id, *options):
    return [event["message"] for event in cil.run_json("logs", experiment_id, *options)["items"]]


def test_plan_counts_reusable_runs_and_stores_nothing(cil, running_service, finished_experiment_id):
    initial_total = running_service.get("/experiments")["total"]
    spec = write_spec(STUDY | {"class_orders": 4})
    assert (cil.run_json("plan", spec)["runs_done"], cil.run_json("plan", spec, "--fresh")["runs_done"]) == (9, 0)
    text = cil("plan", spec)
    assert "12 (arms 3 x class orders 4 x seeds 1), 9 already done" in text
    assert ESCAPED_NAME in text
    assert ", ".join(SPECIAL_ARM_NAMES) in text
    assert running_service.get("/experiments")["total"] == initial_total


@pytest.mark.slow
def test_experiment_lifecycle_from_submission_to_deletion(cil, running_service):
    experiment = cil.run_json("submit", write_spec(make_tiny_spec(seeds=[3])))["id"]
    assert "queued, 0%: 0 of 1 runs done, 1 queued\nNo worker is running" in cil("status", experiment)
    assert cil.run_json("cancel", experiment)["status"] == "cancelled"
    watch_result = cil.run("watch", experiment)
    assert watch_result.code == 1
    assert re.fullmatch(f"error: .*cancelled.*`cil retry {experiment}`.*", watch_result.err.splitlines()[-1])
    assert "1 queued" in cil("retry", experiment)
    assert "1 cancelled" in cil("cancel", experiment)
    assert cil.run_json("retry", experiment)["status"] == "queued"
    assert "0 of 2 runs done" in cil("extend", experiment, "--class-orders", 2)
    assert cil.run_json("extend", experiment, "--arm", "name: IL2M, corrector: il2m")["runs"]["total"] == 4
    duplicate_field_error = cil.run_failing(
        "extend", experiment, write_spec({"arms": [{"corrector": "nme"}]}), "--arm", "corrector: lda"
    )
    assert duplicate_field_error.startswith("arms: ")
    assert cil.run_json("extend", experiment, write_spec({"seeds": [4]}))["spec"]["seeds"] == [3, 4]
    running_service.drain_queue()
    assert cil.run_json("watch", experiment)["runs"]["succeeded"] == 8

    used_bytes = {item["id"]: item["checkpoint_bytes"] for item in cil.run_json("disk")["experiments"]}[experiment]
    assert 0 < cil.run_json("prune", experiment, "--keep", "final")["freed_bytes"] < used_bytes
    assert cil("prune", experiment).startswith("Freed ")
    assert cil.run_json("status", experiment)["spec"]["keep"] == "none"
    assert cil("delete", experiment) == f"Deleted {experiment}.\n"
    assert f"'{experiment}'" in cil.run_failing("status", experiment)


def test_submit_and_watch_keeps_progress_off_standard_output(cil, finished_experiment_id):
    result = cil.run("submit", write_spec(STUDY), "--watch", "--json")
    experiment = json.loads(result.out)
    assert (result.code, experiment["status"]) == (0, "succeeded")
    assert f"{ESCAPED_NAME} 100% 9 of 9 runs done" in result.err
    assert "Tukey HSD" in cil("submit", write_spec(STUDY), "--watch")
    assert cil.run_json("delete", experiment["id"]) == {"deleted": experiment["id"]}


def test_status_and_watch_report_failed_runs(cil, running_service):
    experiment = running_service.run_experiment(make_tiny_spec(arms=[{"name": "fine"}, DIVERGING_ARM]))
    error = running_service.runs(experiment, status="failed")[0]["error"]
    assert f"1 failed: {error[:40]}" in cil("status", experiment)
    result = cil.run("watch", experiment)
    assert result.code == 1
    assert re.fullmatch(f"error: 1 run .*diverges: {re.escape(error.splitlines()[0])}", result.err.splitlines()[-1])
    assert "excluded, failed: diverges" in result.out


def test_list_and_disk_show_experiments(cil, running_service, finished_experiment_id):
    running_service.run_experiment(STUDY)
    assert cil.run_json("list", "--limit", 1, "--offset", 1) == running_service.get("/experiments", limit=1, offset=1)
    assert "see --limit and --offset" in cil("list", "--limit", 1)
    for command in "list", "disk":
        assert any(ESCAPED_NAME in line and finished_experiment_id in line for line in cil(command).splitlines())


def test_logs_escape_control_characters_and_markup(cil, running_service, finished_experiment_id):
    with running_service.database.write() as connection:
        events.log_event(connection, "\x1b[2J[red]wiped[/red] :smile:", experiment=finished_experiment_id)
    assert cil("logs", finished_experiment_id).endswith("\\x1b[2J[red]wiped[/red] :smile:\n")
    expected = running_service.get_log_messages(finished_experiment_id)
    assert fetch_log_messages(cil, finished_experiment_id, "--follow") == expected


def test_logs_continue_after_the_first_page_and_filter_by_level(
    cil, running_service, finished_experiment_id, monkeypatch
):
    monkeypatch.setattr("cilcore.cli.experiments.FIRST_PAGE_SIZE", 2)
    with running_service.database.write() as connection:
        for message in "abc":
            events.log_event(connection, message, "error", experiment=finished_experiment_id)
    assert fetch_log_messages(cil, finished_experiment_id) == running_service.get_log_messages(finished_experiment_id)
    assert fetch_log_messages(cil, finished_experiment_id, "--level", "error") == ["a", "b", "c"]


def test_results_match_the_api(cil, running_service, finished_experiment_id):
    path = f"/experiments/{finished_experiment_id}/paired"
    assert cil.run_json("results", finished_experiment_id)["paired"] == running_service.get(path)
    options = "--metric", "forgetting", "--alpha", 0.1, "--reference", "=1+1", "--level", "corrector=il2m"
    expected = running_service.get(path, metric="forgetting", alpha=0.1, reference="=1+1", arms=SPECIAL_ARM_NAMES[2])
    assert cil.run_json("results", finished_experiment_id, *options)["paired"] == expected
    assert f"{SPECIAL_ARM_NAMES[2]} - {SPECIAL_ARM_NAMES[1]}" in cil("results", finished_experiment_id)
    runs = cil.run_json("results", finished_experiment_id, "--runs", "--arm", "=1+1", "--class-order", 2)["items"]
    assert runs == running_service.runs(finished_experiment_id, arm="=1+1", class_order=2)
    assert cil("results", finished_experiment_id, "--runs").count(SPECIAL_ARM_NAMES[2]) == 3


def test_listed_runs_name_their_condition(cil, running_service):
    experiment = running_service.run_experiment(make_tiny_spec(grid={"memory.per_class": [2, 5]}))
    listed = cil("results", experiment, "--runs")
    assert "random in per_class=2" in listed and "random in per_class=5" in listed


def test_results_across_experiments(cil, running_service, finished_experiment_id):
    other = running_service.run_experiment(make_tiny_spec(selector="herding", class_orders=3))
    assert "herding - a_b&c" in cil("results", finished_experiment_id, other)
    incompatible_id = running_service.run_experiment(make_tiny_spec(evaluate_on="validation"))
    message = cil.run_failing("results", finished_experiment_id, incompatible_id)
    assert re.match(f"evaluate_on: .*{finished_experiment_id}.*test.*{incompatible_id}.*validation", message)


def test_export_and_import(cil, finished_experiment_id, tmp_path):
    (tmp_path / "runs.csv").write_text(cil("export", finished_experiment_id))
    assert (
        cil.run_json("compare", "runs.csv")["paired"]["pairs"]
        == cil.run_json("results", finished_experiment_id)["paired"]["pairs"]
    )
    assert len(cil.run_json("export", finished_experiment_id)["runs"]) == 9
    assert cil("export", finished_experiment_id, "--output", "table.tex") == "Wrote table.tex.\n"
    assert r"\begin{table}" in (tmp_path / "table.tex").read_text()
    saved = cil.run_json("export", finished_experiment_id, "--format", "pdf", "--figure", "intervals")
    assert saved["file"] == f"red-odd-name-{finished_experiment_id}-intervals.pdf"
    assert saved["bytes"] == (tmp_path / saved["file"]).stat().st_size
    cil("export", finished_experiment_id, "-o", "study.bundle.zip")
    assert "succeeded, 100%: 9 of 9 runs done" in cil("import", "study.bundle.zip")


def test_failed_export_leaves_the_output_file_unchanged(cil, finished_experiment_id, tmp_path):
    (tmp_path / "table.md").write_text("mine")
    assert cil.run_failing("export", finished_experiment_id, "-o", "table.md", "--metric", "nope").startswith("metric")
    assert (tmp_path / "table.md").read_text() == "mine"


def test_dataset_add_and_list(cil):
    added = cil.run_json("dataset", "add", "parts", write_dataset("parts.npz"))
    assert (added["shape"], sum(added["train_counts"])) == ([8, 8, 1], 120)
    assert "16x16x1" in cil("dataset", "add", "larger", "parts.npz", "--size", 16)
    assert added in cil.run_json("dataset", "list")["items"]
    assert ["parts", "10", "120", "40", "8x8x1", added["hash"][:8]] in map(
        str.split, cil("dataset", "list").split("\n")
    )


def test_workers_reports_an_empty_list(cil):
    assert cil.run_json("workers") == {"items": [], "total": 0}
    assert cil("workers") == "No worker is running. Start one with `cil worker`.\n"


def test_read_only_link_allows_reads_and_rejects_writes(cil, running_service, finished_experiment_id, monkeypatch):
    assert cil("link") == f"{running_service.url}/#/?token={TOKEN}\n"
    link = cil.run_json("link", finished_experiment_id, "--read-only")
    assert link["url"] == f"{running_service.url}/#/experiments/{finished_experiment_id}?token={link['token']}"
    monkeypatch.setenv("CIL_TOKEN", link["token"])
    assert cil("export", finished_experiment_id).startswith("id,arm,")
    assert "read-only" in cil.run_failing("delete", finished_experiment_id)
    assert "read-only" in cil.run_failing("dataset", "add", "x", ".")


@pytest.mark.parametrize("command", COMMANDS_WITH_ID)
def test_unknown_experiment_error_names_the_escaped_id(cil, command):
    assert "'absent'" in cil.run_failing(command, "absent")
    assert r"'../\x1b[2J'" in cil.run_failing(command, "../\x1b[2J", "--json")


@pytest.mark.parametrize(
    ("arguments", "pattern"),
    [
        ("submit absent.yaml", "absent.yaml: No such file or directory"),
        ("submit .", r"\.: Is a directory"),
        ("plan spec.json", "selecter: .*'selector'"),
        ("import spec.json", "spec.json: .*bundle"),
        ("import absent", "absent: No such file or directory"),
        ("import .", r"\.: .*study.json"),
        ("list --limit 0", "limit: "),
        ("list --limit many", ".*'--limit'"),
        ("status", ".*'ID'.*`cil status --help`"),
        ("extend ID", ".*--arm, --class-orders or --seeds"),
        ("extend ID --arm [", "--arm, line 1: "),
        ("extend ID --seeds 0", "seeds: "),
        ("results ID --arm a_b&d", "arms: .*'a_b&d'.*'a_b&c'"),
        ("results ID --runs --arm nope", "arms: .*'nope'"),
        ("results ID --arm \udcff", ".*request.*udcff"),
        ("results ID --alpha nan", "alpha: "),
        ("results ID --class-order 9", "class_order: .*'9'.*1, 2 and 3"),
        ("export ID --format xlsx", "format: .*'xlsx'.*csv, tasks-csv"),
        ("export ID -o results.xlsx", r"format: .*\.xlsx"),
        ("export ID -o absent/runs.csv", "absent/runs.csv: No such file or directory"),
        ("prune ID --keep some", "keep: "),
        ("dataset add ../x spec.json", "name: "),
        ("dataset add x absent.npz", "absent.npz"),
    ],
)
def test_error_is_one_line_that_names_the_field(cil, finished_experiment_id, arguments, pattern):
    write_spec(make_tiny_spec(selecter="random"))
    assert re.match(pattern, cil.run_failing(*arguments.replace("ID", finished_experiment_id).split()))


def test_connection_errors_name_the_environment_variable(cil, monkeypatch):
    monkeypatch.setenv("CIL_TOKEN", "wrong")
    assert "CIL_TOKEN" in cil.run_failing("list")
    monkeypatch.setenv("CIL_URL", f"http://127.0.0.1:{find_free_port()}")
    for arguments in ["list"], ["watch", "abc"], ["logs", "abc", "--follow"], ["export", "0123456789ab"]:
        assert re.search("`cil up`.*CIL_URL", cil.run_failing(*arguments))
    for malformed in "127.0.0.1:1", "http://", "http://127.0.0.1:port":
        monkeypatch.setenv("CIL_URL", malformed)
        assert cil.run_failing("list").startswith("CIL_URL: ")


def test_non_cilcore_server_is_rejected(cil, tmp_path, monkeypatch):
    (tmp_path / "v1").mkdir()
    (tmp_path / "v1" / "experiments").write_text("<html>")
    monkeypatch.setattr(SimpleHTTPRequestHandler, "log_message", lambda *_: None)
    with HTTPServer(("127.0.0.1", 0), SimpleHTTPRequestHandler) as server:
        threading.Thread(target=server.handle_request).start()
        monkeypatch.setenv("CIL_URL", f"http://127.0.0.1:{server.server_port}")
        assert re.search("not a cilcore service.*CIL_URL", cil.run_failing("list"))


@pytest.mark.slow
def test_cil_starts_without_the_heavy_libraries():
    code = "import sys, cilcore.cli; print({'httpx', 'numpy', 'pandas', 'pydantic'} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "set()\n"


@pytest.mark.slow
def test_broken_pipe_prints_no_error():
    reader, writer = os.pipe()
    os.close(reader)
    result = subprocess.run([*CIL_COMMAND, "--version"], stdout=writer, stderr=subprocess.PIPE)
    os.close(writer)
    assert (result.returncode, result.stderr) == (1, b"")


def test_error_shared_by_several_arms_is_printed_once(cil, tmp_path):
    arms = [{"name": name, "loss.weight": 2} for name in "ab"] + [{"name": "c", "selctor": "random"}]
    (tmp_path / "spec.json").write_text(json.dumps({"dataset": "digits", "arms": arms}))
    shared, other = cil.run_failing("plan", "spec.json").split("; also ")
    assert "arms.0.loss.weight, arms.1.loss.weight: " in shared
    assert other.startswith("arms.2.selctor: ")
