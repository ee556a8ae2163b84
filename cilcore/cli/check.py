"""`cil check`."""

from pathlib import Path
from typing import Annotated

import typer
from rich.console import Console

from cilcore.cli.output import AsJson, print_output
from cilcore.client.terminal import print_message
from cilcore.errors import CilError
from cilcore.extras import require_extra
from cilcore.jsontypes import Json
from cilcore.spec.files import parse_document


@require_extra("train")
def check_plugin_file(
    file: Annotated[Path, typer.Argument(exists=True, dir_okay=False, help="A plug-in's Python file.")],
    arm: Annotated[
        str, typer.Option(metavar="FIELDS", help="Arm fields, such as 'network: lenet, head: cosine'.")
    ] = "",
    as_json: AsJson = False,
) -> None:
    """Test a plug-in on a small dataset: whether it runs, exports, resumes exactly and is reproducible."""
    fields = parse_document(f"{{{arm}}}", "--arm")

    from cilcore.runner.check import check_plugin

    findings = [finding.model_dump() for finding in check_plugin(file, fields)]
    print_output({"items": findings, "total": len(findings)}, as_json, _print_findings)
    if failed := sum(finding["problem"] is not None for finding in findings):
        raise CilError(f"{failed} of {len(findings)} checks failed")


def _print_findings(console: Console, findings: Json) -> None:
    for finding in findings["items"]:
        line = f"{finding['component']}: {finding['check']}"
        if finding["problem"] is None:
            print_message(console, f"ok      {line}", "green")
        else:
            for part in f"FAILED  {line}: {finding['problem']}".splitlines():
                print_message(console, part, "red")
