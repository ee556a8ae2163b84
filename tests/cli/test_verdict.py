import io
import json
import subprocess
import sys

import pytest
import typer
from rich.console import Console
from typer.testing import CliRunner

from cilcore.cli import verdict
from cilcore.cli.compare import compare_table
from cilcore.stats.formatting import format_interval, format_p_value
from cilcore.stats.inference.paired import run_paired_t_tests
from cilcore.stats.inference.tukey import run_tukey_hsd
from cilcore.stats.queries import StatisticsQuery
from cilcore.stats.summary import compute_summary
from tests.support.synthetic_studies import build_thesis_grid, generate_runs, read_observations


def render_results(runs, encoding="utf-8"):
    observations = read_observations(runs)
    output = io.TextIOWrapper(io.BytesIO(), encoding=encoding)
    console = Console(file=output, width=80, color_system=None)
    verdict.print_summary(console, compute_summary(observations).model_dump())
    verdict.print_paired(console, run_paired_t_tests(observations).model_dump())
    verdict.print_tukey(console, run_tukey_hsd(observations).model_dump())
    output.seek(0)
    return output.read()


def test_long_names_do_not_truncate_numbers_in_80_columns():
    runs = generate_runs(
        {"selector=core_high,corrector=bic_an,memory.per_class=20": 0.8, "herding": 0.799, "none": 0.3}
    )
    text = render_results(runs)
    assert max(map(len, text.splitlines())) <= 80
    assert "…" not in text
    for pair in run_paired_t_tests(read_observations(runs)).pairs:
        assert format_interval(pair.lower, pair.upper, signed=True) in text
        assert format_p_value(pair.p_adj) in text


def test_names_are_never_markup_or_escapes():
    text = render_results(generate_runs({"[/bold]:smile:": 0.8, "\x1b[2Jx": 0.5, "naïve": 0.3}), encoding="ascii")
    assert "\x1b" not in text
    assert all(name in text for name in ("[/bold]:smile:", r"\x1b[2Jx", r"na\xefve"))


def test_a_long_table_keeps_its_columns_and_its_names_as_text():
    runs = generate_runs({"\x1b[2Jnaïve": 0.9} | {f"[b]{number}": 0.3 + number / 50 for number in range(20)}, seeds=1)
    lines = [line for line in render_results(runs, encoding="ascii").splitlines() if " - " in line and "0." in line]
    pairs = run_paired_t_tests(read_observations(runs)).pairs
    assert (len(lines), len(set(map(len, lines[: len(pairs)])))) == (2 * len(pairs), 1)
    assert lines[0].split()[:4] == ["[b]0", "-", r"\x1b[2Jna\xefve", f"{pairs[0].meandiff:+.4f}"]


def test_untestable_study_prints_the_reason_and_the_excluded_runs():
    runs = generate_runs({"a": 0.8, "b": 0.5}, orders=1, seeds=1)
    runs[1]["status"] = "failed"
    text = render_results(runs)
    assert "No verdict: a comparison needs 2 arms with results." in text
    assert "failed: b, class order 1, seed 0" in text


@pytest.mark.parametrize(("p", "text"), [(5e-5, "5.0e-05"), (0.04321, "0.0432"), (0.0, "<1e-300"), (None, "n/a")])
def test_a_small_p_is_not_shown_as_zero(p, text):
    assert format_p_value(p) == text


def test_compare_command_applies_column_and_arm_options(tmp_path):
    path = tmp_path / "errors.csv"
    path.write_text("split,a,b,c\n1,0.11,0.2,0.5\n2,0.12,0.22,0.5\n3,0.1,0.21,0.5\n")
    app = typer.Typer()
    app.command()(compare_table)
    arguments = [str(path), "--class-order-column", "split", "--lower-is-better", "--arm", "b", "--reference", "a"]
    assert "a ranks first (lower is better)" in CliRunner().invoke(app, arguments).stdout
    response = json.loads(CliRunner().invoke(app, [*arguments, "--json"]).stdout)
    assert [pair["meandiff"] for test in ("tukey", "paired") for pair in response[test]["pairs"]] == pytest.approx(
        [0.1] * 2
    )


@pytest.mark.slow
def test_verdict_module_imports_no_numpy_pydantic_or_scipy():
    code = "import sys, cilcore.cli.verdict; print({'numpy', 'pydantic', 'scipy'} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "set()"


def test_the_verdict_on_two_conditions_fits_one_screen():
    console = Console(file=io.StringIO(), width=80, color_system=None)
    verdict.print_results(console, build_thesis_grid().get_report(StatisticsQuery()).model_dump())
    lines = console.file.getvalue().splitlines()
    assert len(lines) <= 35
    assert [line.split()[0] for line in lines if ")*" in line] == ["herding+bic_an", "core_high+bic_an"]
