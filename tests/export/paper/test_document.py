import re

import pytest

import cilcore
from tests.support.paper_studies import build_study_reader, compile_document, export_text, extract_archive
from tests.support.specs import make_tiny_spec

pytestmark = pytest.mark.slow

SPECIAL_NAMES = [
    r"a_b&c #1 100% $x^2$ ~{}\relax",
    "[x]|<y>--`q` ^^M",
    "λ=0.5 研究 " + "".join(map(chr, range(0xA1, 0xB8))),
    *("".join(map(chr, range(start, start + 48))) for start in range(0xC0, 0x180, 48)),
    "W" * 200,
]
METHODS = ["finetune", "ewc", "lwf", "icarl", "bic", "wa", "podnet", "der", "foster"]
# Prints the width of each table before it is scaled, and the width of the line.
PREAMBLE = r"""\usepackage{booktabs,graphicx}
\let\scaletable\resizebox
\renewcommand{\resizebox}[3]{\sbox0{#3}\typeout{WIDTHS \the\wd0 \space\the\linewidth}\scaletable{#1}{#2}{#3}}
"""


def test_exports_of_a_trained_study_compile_to_a_two_page_paper(tmp_path):
    arms = [{"method": name} for name in ("finetune", "lwf", "icarl", "wa")]
    spec = make_tiny_spec(arms=arms, conditions=[{}, {"scenario": {"increment": 6}}], class_orders=3)
    del spec["selector"]
    path = cilcore.run(spec, progress=False).export(tmp_path / "study.paper.zip", columns=2)
    figures = [
        f"{name}.{suffix}" for name in ("curves", "storage", "compute", "intervals") for suffix in ("pdf", "tex")
    ]
    names = extract_archive(path.read_bytes(), tmp_path)
    assert names == ["table.tex", "methods.tex", "references.bib", *figures, "main.tex"]
    assert r"\documentclass[twocolumn]" in (tmp_path / "main.tex").read_text()
    assert "main.pdf (2 pages" in compile_document(tmp_path)
    assert r"\bibitem{rebuffi2017icarl}" in (tmp_path / "main.bbl").read_text()


@pytest.mark.parametrize("columns", [1, 2])
def test_large_tables_and_special_names_fit_the_page(tmp_path, columns):
    six_conditions = {"dataset": ["cifar100", "imagenet100", "cub200"], "scenario.base_classes": [10, 50]}
    long_name = "Prompt tuning with a frozen backbone and prototype alignment (ours)"
    arms = [*({"method": name} for name in METHODS), {"name": long_name}]
    titles = [{"name": name, "label_noise": index / 10} for index, name in enumerate(SPECIAL_NAMES[:2])]
    readers = [
        build_study_reader(name="six", arms=arms, grid=six_conditions, class_orders=3),
        build_study_reader(name="costs", arms=arms, class_orders=3),
        build_study_reader(name="long", arms=[{"name": f"method {index}"} for index in range(60)]),
        build_study_reader(name="研究", arms=[{"name": name} for name in SPECIAL_NAMES], conditions=titles),
    ]
    body = [export_text(reader, name, columns=columns) for reader in readers for name in ("methods", "latex")]
    (tmp_path / "references.bib").write_text(export_text(readers[0], "bibtex"))
    (tmp_path / "main.tex").write_text(
        "\n".join(
            [
                rf"\documentclass[{'twocolumn' if columns == 2 else 'onecolumn'}]{{article}}" + PREAMBLE,
                r"\begin{document}",
                *body,
                r"\bibliographystyle{plain}\bibliography{references}\end{document}",
            ]
        )
    )
    widths = re.findall(r"WIDTHS ([\d.]+)pt ([\d.]+)pt", compile_document(tmp_path))
    scales = [float(line_width) / float(width) for width, line_width in widths]
    assert len(scales) >= len(readers) and min(scales) >= 7 / 8  # An 8 pt font is printed with at least 7 pt.
