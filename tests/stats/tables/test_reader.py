import numpy as np
import pytest

from cilcore.errors import InvalidInput
from cilcore.stats.tables.reader import parse_table, read_table

PLAIN = "arm,class_order,seed,value\nherding,1,0,0.41\nherding,2,0,0.4\nnaïve,1,0,0.17\nnaïve,2,0,0.18\n"
EXPECTED = {("herding", 1, 0): 0.41, ("herding", 2, 0): 0.4, ("naïve", 1, 0): 0.17, ("naïve", 2, 0): 0.18}
TWO_TABLES = "table,method,class_order,mean,sd\n3.2,a,1,0.1,0.01\n4.1,a,1,0.2,0.01\n4.1,b,1,0.3,0.02\n"


def get_values_by_run(observations):
    arm_names = [observations.arms[arm] for arm in observations.arm]
    keys = zip(arm_names, observations.class_order.to_labels(), observations.seed.to_labels(), strict=True)
    return dict(zip(keys, observations.value.tolist(), strict=True))


@pytest.mark.parametrize(
    "text",
    [
        PLAIN,
        PLAIN.replace("\n", "\r"),
        PLAIN.replace(",", "\t"),
        PLAIN.replace(",", ", ").replace("\n", ",\r\n"),
        "sep=;\n" + PLAIN.replace(",", ";").replace(".", ","),
        "Results, by method\nSeed,0\n\n" + PLAIN.replace("\nnaïve", "\n,,,\nnaïve"),
        PLAIN.replace("arm,class_order,seed,value", "Method,Class Order ,SEED,Accuracy"),
        PLAIN.replace("herding,2,0", "Herding,2.0,0.0").replace("naïve,2", "nai\u0308ve,2"),
        PLAIN.replace("naïve,1", "arm,class_order,seed,value\nnaïve,1"),
        "order;herding;naïve;Average;note\n1;41%;17,0 %;29%;first try\n2;40%;18%;29%;\n",
        "```\n| order | herding | naïve |\n|--:|--|--|\n| 1 | 4.1e-1 | .17 |\n| 2 | 0.4 | 0.18 |\n```",
    ],
)
def test_format_variants_parse_to_the_same_values(text):
    assert get_values_by_run(parse_table(text)) == pytest.approx(EXPECTED)


@pytest.mark.parametrize(
    ("text", "field", "pattern"),
    [
        ("", "table", "empty"),
        ("arm,value\n", "table", "no rows"),
        ("a,b\n1,2\n", "table", "no header"),
        ("arm,seed,top1\na,0,1\n", "table", "--value-column"),
        ("arm,accuracy,score\na,1,2\n", "table", "'accuracy' and 'score'"),
        ("seed,a,a\n0,1,2\n", "table", "'a'"),
        (PLAIN.replace("0.41", "NaN"), "line 2", "'NaN'"),
        (PLAIN.replace("0.41", "0.41 ± 0.01"), "line 2", "'0.41 ± 0.01'.*each run"),
        (PLAIN.replace("0.41", "0,41"), "line 2", "5 cells"),
        (PLAIN.replace("0.41", '"0,41"'), "line 2", "'0,41'.*decimal mark"),
        (PLAIN.replace("0.17", "17%"), "line 4", "'17%'.*percent"),
        ('arm,value\na,"1,234"\n', "line 2", "'1,234'.*thousands"),
        (PLAIN + "Total,6,0,1.16\n", "line 6", "arm.*'Total'"),
        ("order,a,b\n1,1,2\nMean,1,2\n", "line 3", "class order.*'Mean'"),
        (PLAIN + "herding,1,0,0.5\n", "lines 2 and 6", "'herding'"),
        (TWO_TABLES, "lines 2 and 3", r"'table' \(3.2 and 4.1\).*--where table=3.2"),
    ],
)
def test_invalid_table_error_names_the_location_and_value(text, field, pattern):
    with pytest.raises(InvalidInput, match=pattern) as raised:
        parse_table(text)
    assert raised.value.field == field


def test_filters_and_column_options_resolve_duplicate_runs():
    assert get_values_by_run(parse_table(TWO_TABLES, where=["Table=4.1"])) == {("a", 1, 0): 0.2, ("b", 1, 0): 0.3}
    actual = parse_table(TWO_TABLES, where=["method=A"], columns={"seed": "table", "value": "SD"})
    assert get_values_by_run(actual) == {("a", 1, "3.2"): 0.01, ("a", 1, "4.1"): 0.01}


@pytest.mark.parametrize(
    ("where", "field", "pattern"),
    [
        (["table"], "--where", "COLUMN=VALUE"),
        (["tabel=3.2"], "--where", "'tabel'.*'table'"),
        (["table=9"], "--where table", "3.2 and 4.1"),
        (["table=3.2", "method=b"], "--where", "table=3.2 and method=b"),
    ],
)
def test_invalid_filter_error_names_the_option_and_value(where, field, pattern):
    with pytest.raises(InvalidInput, match=pattern) as raised:
        parse_table(TWO_TABLES, where)
    assert raised.value.field == field


def test_names_that_differ_in_case_stay_apart_when_both_have_the_same_run():
    assert parse_table("arm,value\nbic,1\nBiC,2\n").arms == ("bic", "BiC")


def test_empty_cells_and_failed_runs_have_no_value():
    actual = parse_table("arm,seed,status,forgetting\na,0,ok,0.1\na,1,Failed,0.2\na,2,ok,n/a\na,3,ok,\n")
    assert np.isnan(actual.value).tolist() == [False, True, True, True]
    assert actual.lower_is_better


def test_files_are_utf8_with_or_without_a_byte_order_mark(tmp_path):
    path = tmp_path / "results.csv"
    with pytest.raises(InvalidInput, match="No such file") as raised:
        read_table(path)
    assert raised.value.field == str(path)
    path.write_text(PLAIN, encoding="utf-8-sig")
    assert get_values_by_run(read_table(path)) == EXPECTED
    path.write_text(PLAIN, encoding="cp1252")
    with pytest.raises(InvalidInput, match="UTF-8") as raised:
        read_table(path)
    assert raised.value.field == str(path)


WANDB = """"Name","State","Notes","Runtime","model","seed","accuracy"
"a-1","finished","-","900","er","0","0.4"
"a-2","crashed","-","20","er","1","0.88"
"a-3","finished","-","900","er","1","0.5"
"a-4","killed","-","20","er","2","0.9"
"a-5","failed","-","1","","",""
"a-6","running","-","20","icarl","0","NaN"
"""
MLFLOW = """run_id,status,start_time,metrics.accuracy,params.method,params.seed,tags.mlflow.runName
f1,FINISHED,2024-05-01,0.4,er,0,x
f2,FAILED,2024-05-01,0.88,er,2,y
f3,FINISHED,2024-05-01,0.5,er,1,z
f4,SCHEDULED,2024-05-01,,icarl,0,w
"""


@pytest.mark.parametrize("text", [WANDB, MLFLOW])
def test_only_the_finished_runs_of_a_tracker_count(text):
    actual = get_values_by_run(parse_table(text))
    assert {key: value for key, value in actual.items() if not np.isnan(value)} == {
        ("er", 1, 0): 0.4,
        ("er", 1, 1): 0.5,
    }
    assert len(actual) == 4


@pytest.mark.parametrize("word", ["exploded", ""])
def test_unknown_status_is_rejected(word):
    with pytest.raises(InvalidInput, match=f"status '{word}'") as raised:
        parse_table(WANDB.replace("killed", word))
    assert raised.value.field == "line 5"


@pytest.mark.parametrize(
    ("header", "is_lower"),
    [
        *(
            (header, True)
            for header in (
                "Average Forgetting (AFGT) ↓",
                "avg_forgetting",
                "top1Error",
                "val/loss",
                r"X $\downarrow$",
                "FGT",
            )
        ),
        *((header, False) for header in ("BWT", "Forgetting ↑", "lossless score", "Avg Acc (%)", "F1")),
    ],
)
def test_the_direction_is_read_from_the_header(header, is_lower):
    assert parse_table(f"arm,{header}\na,1\n", columns={"value": header}).lower_is_better == is_lower


def test_header_with_ambiguous_direction_requires_lower_is_better():
    text = "arm,accuracy drop\na,1\n"
    columns = {"value": "accuracy drop"}
    with pytest.raises(InvalidInput, match="--lower-is-better"):
        parse_table(text, columns=columns)
    assert parse_table(text, columns=columns, lower_is_better=True).lower_is_better


@pytest.mark.parametrize("cell", ["**64.9 ± 1.2**", "64.9+/-1.2", "64.9 (1.2)", r"$64.9 \pm 1.2$", "64.9% ± 1.2%"])
def test_mean_with_spread_is_rejected(cell):
    with pytest.raises(InvalidInput, match="each run") as raised:
        parse_table(f"| Method | Accuracy |\n|--|--|\n| ER | {cell} |\n")
    assert raised.value.field == "line 3"


def test_condition_column_distinguishes_runs_with_equal_keys():
    text = "dataset,arm,seed,value\ncub,a,0,0.1\ncars,a,0,0.2\n"
    with pytest.raises(InvalidInput, match="--condition-column"):
        parse_table(text)
    for actual in (
        parse_table(text, columns={"condition": "dataset"}),
        parse_table(text.replace("dataset", "Condition")),
    ):
        assert actual.value.tolist() == [0.1, 0.2]
