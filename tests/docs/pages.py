"""Extracts the code blocks, commands and specs of the README and the docs."""

import re
from pathlib import Path

ROOT = Path(__file__).parents[2]
PAGES = sorted([*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")])


def extract_code_blocks(page, language):
    return re.findall(rf"```{language}\n(.*?)```", (ROOT / page).read_text(), re.DOTALL)


def extract_commands(page):
    """Return the lines of the page's code blocks that call `cil` or `curl`."""
    return re.findall(r"^(?: {4})?((?:cil|curl) .*)", (ROOT / page).read_text(), re.MULTILINE)


SPECS = {str(file.relative_to(ROOT)): file.read_text() for file in sorted(ROOT.glob("examples/**/*.yaml"))} | {
    f"{page.name}-{number}": text
    for page in PAGES
    for number, text in enumerate(extract_code_blocks(page, "yaml"))
    if re.search("^(dataset|preset):", text, re.MULTILINE) and page.name != "tutorial.md"  # It needs its plug-in.
}
ADDED_DATA_SPECS = "examples/main-table.yaml", "examples/styles/study.yaml"
"""Specs that need particular datasets, and have their own tests."""
