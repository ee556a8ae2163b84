import csv
import io
import json

from cilcore.client.frames import build_scalars_frame
from cilcore.export.csv_tables import SCALAR_FIELDS, iter_run_lines, iter_scalar_lines
from cilcore.export.task_csv import iter_task_chunks
from cilcore.stats.compare import compare_observations
from cilcore.stats.queries import StatisticsQuery
from cilcore.stats.tables.reader import parse_table
from tests.support.synthetic_studies import build_reader, build_thesis_grid, generate_runs, read_observations

NAMES = {"=1+1": 0.8, "'=x": 0.7, '-a, "b";\nc': 0.6, "@d": 0.5, "total": 0.4}


def parse_rows(lines):
    return list(csv.DictReader(io.StringIO("".join(lines), newline="")))


def test_no_cell_starts_a_formula():
    runs = generate_runs(NAMES, orders=1, seeds=1)
    runs[0] |= {"status": "failed", "error": "+boom", "metrics": None}
    actual_rows = parse_rows(iter_run_lines(runs, build_reader(runs).spec))
    assert [row["arm"] for row in actual_rows] == ["'=1+1", "''=x", '\'-a, "b";\nc', "'@d", "total"]
    assert (actual_rows[0]["error"], actual_rows[0]["final_accuracy"]) == ("'+boom", "")


def test_compare_reads_the_runs_back_to_the_same_verdict():
    runs = generate_runs(NAMES)
    runs[0] |= {"status": "failed", "error": "loss is nan, at task 2"}
    runs[11]["status"] = "running"
    read = compare_observations(parse_table("".join(iter_run_lines(runs, build_reader(runs).spec))))
    stored = compare_observations(read_observations(runs))
    for actual, expected in (read.paired, stored.paired), (read.tukey, stored.tukey):
        assert (actual.verdict, actual.caveats, actual.pairs) == (expected.verdict, expected.caveats, expected.pairs)


def test_task_csv_has_one_row_per_task():
    runs = generate_runs({"a": 0.8}, orders=2, seeds=1)
    actual_rows = parse_rows(map(bytes.decode, iter_task_chunks(build_reader(runs), [0])))
    assert [(row["class_order"], row["task"]) for row in actual_rows] == [
        (order, task) for order in "12" for task in "123"
    ]
    assert float(actual_rows[-1]["accuracy"]) == runs[1]["tasks"][2]["accuracy"]
    assert json.loads(actual_rows[-1]["classes"]) == [2, "cat"]


def test_a_run_has_its_condition_and_a_column_for_each_axis():
    grid = build_thesis_grid(orders=1)
    first, *_, last = parse_rows(iter_run_lines(grid.read_runs(range(20)), grid.spec))
    columns = "condition", "noise.variance", "selector", "corrector", "bound", "parameters"
    assert [first[column] for column in columns] == ["variance=0", "0", "", "", "True", "464154"]
    assert [last[column] for column in columns] == ["variance=0.5", "0.5", "core_high", "bic_an", "False", "464154"]


def test_compare_reads_conditions_and_bounds_back():
    grid = build_thesis_grid(orders=4)
    read = compare_observations(parse_table("".join(iter_run_lines(grid.read_runs(range(20)), grid.spec)))).paired
    assert (read.lines, read.pairs) == (
        grid.get_paired(StatisticsQuery()).lines,
        grid.get_paired(StatisticsQuery()).pairs,
    )


def test_scalar_csv_and_frame_have_one_row_per_value():
    runs = generate_runs({'a,"b': 0.8}, orders=2, seeds=1)
    runs[1]["scalars"] = [{"task": 2, "epoch_scalars": {"=x,y": [0.0, None], "empty": []}, "task_scalars": {"z": 1e-7}}]
    actual_rows = parse_rows(iter_scalar_lines(runs))
    assert [[row[field] for field in ("arm", "class_order", *SCALAR_FIELDS)] for row in actual_rows] == [
        ['a,"b', "2", "2", "1", "'=x,y", "0.0"],
        ['a,"b', "2", "2", "2", "'=x,y", ""],
        ['a,"b', "2", "2", "", "z", "1e-07"],
    ]
    assert build_scalars_frame(runs)[list(SCALAR_FIELDS)].to_csv().splitlines()[1:] == [
        '0,2,1,"=x,y",0.0',
        '1,2,2,"=x,y",',
        "2,2,,z,1e-07",
    ]
