"""Columns of tasks, metrics or settings are never ranked as arms."""

import pytest

from cilcore.errors import InvalidInput
from cilcore.stats.tables.reader import parse_table


def build_table(header):
    columns = range(header.count(","))
    rows = (",".join([str(seed), *(f"0.{9 - column}{seed}" for column in columns)]) for seed in range(3))
    return "\n".join([header, *rows])


@pytest.mark.parametrize(
    "header",
    [
        "seed,task_0,task_1,task_2",
        "seed,Task 1,Task 2,average",
        "seed,T1,T2,T3",
        "seed,0,1,2",
        "seed,10,20,30",
        "seed,10 classes,20 classes",
        "seed,0-9,10-19",
        "seed,acc_after_task1,acc_after_task2",
        "seed,Top1_Acc_Exp/eval_phase/Exp000,Top1_Acc_Exp/eval_phase/Exp001",
        "seed,session0,session1",
        "seed,base,step1,step2",
        "seed,A_1,A_2,A_3",
        "seed,top1,top5",
        "seed,last,avg_acc,bwt",
        "seed,cifar100,imagenet",
        "seed,icarl,lucir,epochs",
        "seed,icarl,lucir,task",
        "seed,icarl,lucir,train_time",
    ],
)
def test_ambiguous_header_is_rejected_and_suggests_the_arm_option(header):
    with pytest.raises(InvalidInput) as raised:
        parse_table(build_table(header))
    assert (raised.value.field, "--arm " in raised.value.cause) == ("table", True)


@pytest.mark.parametrize(
    "header",
    [
        "seed,icarl,lucir,der++",
        "seed,resnet18,resnet32",
        "seed,l2p,il2m,ours_v2",
        "seed,icarl_acc,lucir_acc",
        "seed,A,B,C",
        "seed,base,ours",
        "seed,lr=0.1,lr=0.01",
        "seed,multi_task,focal_loss",
    ],
)
def test_columns_of_methods_are_arms(header):
    assert parse_table(build_table(header)).arms == tuple(header.split(",")[1:])


def test_named_columns_are_arms_whatever_their_names(cil, tmp_path):
    (tmp_path / "runs.csv").write_text(build_table("seed,T1,T2,T3,epochs"))
    ranking = cil.run_json("compare", "runs.csv", "--arm", "T2", "--arm", "T3", "--reference", "T1")["paired"][
        "ranking"
    ]
    assert [arm["name"] for arm in ranking] == ["T1", "T2", "T3"]


def test_a_method_column_beside_task_columns_needs_the_value_column():
    text = "method,seed,task_0,task_1\na,0,0.9,0.5\nb,0,0.9,0.6\n"
    with pytest.raises(InvalidInput) as raised:
        parse_table(text)
    assert "--value-column" in raised.value.cause
    assert parse_table(text, columns={"value": "task_1"}).value.tolist() == [0.5, 0.6]


def test_a_column_of_text_that_could_be_the_arm_is_not_dropped():
    with pytest.raises(InvalidInput) as raised:
        parse_table("strategy,seed,first,second\nicarl,0,0.9,0.5\nlucir,1,0.9,0.6\n")
    assert "--arm-column" in raised.value.cause
