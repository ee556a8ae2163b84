"""`cil compare`."""

from pathlib import Path
from typing import Annotated, Any

import typer
from rich.console import Console

from cilcore.cli.output import AsJson
from cilcore.cli.verdict import print_tests


def _make_column_option(role: str) -> Any:
    return typer.Option(metavar="COLUMN", help=f"The column with the {role}, if it is not detected by name.")


def compare_table(
    file: Annotated[
        Path, typer.Argument(help="A CSV file: arm, class_order, seed, value; or one column for each arm.")
    ],
    where: Annotated[
        list[str] | None, typer.Option(metavar="COLUMN=VALUE", help="Use only these rows. May be repeated.")
    ] = None,
    arm: Annotated[list[str] | None, typer.Option(help="Compare only these arms. May be repeated.")] = None,
    condition: Annotated[list[str] | None, typer.Option(help="Use only these conditions. May be repeated.")] = None,
    reference: Annotated[str | None, typer.Option(help="Pair every arm with this one only.")] = None,
    alpha: Annotated[float, typer.Option(help="The family-wise significance level.")] = 0.05,
    lower_is_better: Annotated[
        bool | None,
        typer.Option("--lower-is-better/--higher-is-better", help="Default: inferred from the column's name."),
    ] = None,
    arm_column: Annotated[str | None, _make_column_option("arm")] = None,
    class_order_column: Annotated[str | None, _make_column_option("class order")] = None,
    seed_column: Annotated[str | None, _make_column_option("seed")] = None,
    value_column: Annotated[str | None, _make_column_option("value")] = None,
    condition_column: Annotated[str | None, _make_column_option("condition, such as the dataset")] = None,
    status_column: Annotated[str | None, _make_column_option("status")] = None,
    as_json: AsJson = False,
) -> None:
    """Test which arm is better, from a table of results, without a service.

    To compare experiments on a service, use `cil results ID ID`.
    """
    from cilcore.stats.compare import compare_observations as both_tests
    from cilcore.stats.tables.reader import read_table

    columns = {"arm": arm_column, "class_order": class_order_column, "seed": seed_column, "value": value_column}
    columns |= {"condition": condition_column, "status": status_column}
    runs = read_table(file, where or (), columns, lower_is_better, has_named_arms=bool(arm))
    comparison = both_tests(runs, alpha, reference, arm, runs.lower_is_better, condition=condition)
    if as_json:
        typer.echo(comparison.model_dump_json(indent=2, ensure_ascii=True))
        return
    print_tests(Console(), comparison.model_dump())
