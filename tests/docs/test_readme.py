"""The README's first study runs in a shell with real processes, and survives a restart of the service."""

import os
import signal
import subprocess
import sys
from pathlib import Path

from tests.docs.pages import extract_code_blocks, extract_commands
from tests.support.servers import wait_until

SMALL_SPEC_OVERRIDES = (
    "training: {base: {epochs: 1}, incremental: {epochs: 1}}\nscenario: {increment: 5}\nclass_orders: 3"
)


def test_first_study_runs_across_a_restart(embedded, tmp_path):
    (tmp_path / "study.yaml").write_text(
        extract_code_blocks("README.md", "yaml")[0].replace("class_orders: 10", SMALL_SPEC_OVERRIDES)
    )
    environment = embedded.environment | {"PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}"}

    def run_line(line):
        result = subprocess.run(line, shell=True, cwd=tmp_path, env=environment, capture_output=True, text=True)
        assert result.returncode == 0, result.stderr
        return result.stdout

    up, plan, submit, *remaining_commands = extract_commands("README.md")
    assert up.partition("#")[0].split() == ["cil", "up"]
    service = embedded.start_server("up")
    assert "27 (arms 9 x class orders 3 x seeds 1)" in run_line(plan)
    experiment = run_line(submit).split()[0]
    wait_until(lambda: embedded.experiment(experiment)["progress"])
    service.send_signal(signal.SIGINT)
    service.wait()

    embedded.start_server("up")
    watched = run_line(remaining_commands[0].replace(" ID", f" {experiment}"))
    initial_log_length = len(embedded.get_log_messages(experiment))
    extended, *_ = [run_line(line.replace(" ID", f" {experiment}")) for line in remaining_commands[1:]]
    assert "27 of 27 runs done" in watched
    assert "30 of 30 runs done" in extended
    assert {
        "reused" in line
        for line in embedded.get_log_messages(experiment)[initial_log_length:]
        if line.startswith("Task")
    } == {True}
    assert "LDA" in (tmp_path / "table.tex").read_text()
    assert (tmp_path / "curves.pdf").read_bytes().startswith(b"%PDF")
    assert "Traceback" not in embedded.log_file.read_text()
