import io
import json

import pytest
from rich.console import Console

from cilcore.cli.methods import list_methods
from cilcore.cli.output import print_table
from cilcore.errors import InvalidInput

NAMES = ["core_high+bic_an+balanced_softmax+lr=0.001", "herding+none"]


@pytest.mark.parametrize("width", [30, 60, 80, 200])
def test_table_never_breaks_a_name_or_drops_a_cell(width):
    console = Console(file=io.StringIO(), width=width)
    values = [[f"{row}.{column}234" for column in range(9)] for row in range(2)]
    rows = [[f"{name} in clean", *cells] for name, cells in zip(NAMES, values, strict=True)]
    print_table(console, ["arm"], [f"metric{column}" for column in range(9)], rows)
    lines = console.file.getvalue().splitlines()
    assert {*NAMES, *values[0], *values[1]} <= {word for line in lines for word in line.split()}
    assert max(map(len, lines)) <= max(width, len(NAMES[0]) + len(" metric0") + 3)


def test_methods_lists_the_components_of_a_role(capsys):
    list_methods("method", as_json=True)
    assert {"icarl", "l2p"} <= {item["name"] for item in json.loads(capsys.readouterr().out)["items"]}
    with pytest.raises(InvalidInput, match=r"--role: .*selector"):
        list_methods("selecter")
