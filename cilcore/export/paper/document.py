"""Builds each file of a paper from a study's results, and an archive of all of them."""

import io
import zipfile
from collections.abc import Sequence
from functools import cached_property
from importlib.resources import files
from string import Template
from typing import Literal

from cilcore.errors import InvalidInput
from cilcore.export.formats import Columns, Figure
from cilcore.export.paper.latex_table import format_latex_table
from cilcore.export.paper.methods_section import format_methods_section
from cilcore.export.paper.names import Name, PaperNames
from cilcore.export.paper.table import DEFAULT_METRICS, build_paper_table, format_markdown_table
from cilcore.export.paper.typesetting import escape_latex, find_citation_keys, format_inline_name, format_label
from cilcore.stats.formatting import escape_unprintable
from cilcore.stats.queries import StatisticsQuery
from cilcore.stats.responses import Paired
from cilcore.stats.results_reader import ResultsReader

_ARCHIVE_FIGURES: dict[Figure, str] = {
    "curves": "the results after each task",
    "storage": "the storage cost",
    "compute": "the inference cost",
    "intervals": "the paired differences",
}
_FIGURE_FLOAT = r"""\begin{{figure}}[tbp]
\centering
\includegraphics[width=\linewidth,height=0.85\textheight,keepaspectratio]{{{figure}.pdf}}
\caption{{{caption}}}
\label{{{label}}}
\end{{figure}}
"""
_TWO_COLUMN_LAYOUT = r"\usepackage[textwidth=6.8125in,textheight=8.875in,columnsep=0.3125in]{geometry}"


class Paper:
    """The files of a paper. Their tests, names and citation keys agree, also across separate exports.

    Args:
        reader: The study's results.
        query: Selects the arms, conditions and test parameters.
        metrics: The table's columns in each condition. The default is average and last accuracy.
        columns: The number of text columns of the paper.
    """

    def __init__(self, reader: ResultsReader, query: StatisticsQuery, metrics: Sequence[str], columns: Columns) -> None:
        self._reader = reader
        self._query = query
        self._metrics = metrics
        self._columns = columns
        self._names = PaperNames(reader)
        self._verdict_metric = query.with_stopping_defaults(reader.spec.get("stopping")).metric
        self._table_label = format_label("tab", reader.spec["name"])

    @cached_property
    def _tests(self) -> list[Paired]:
        reader = self._reader
        conditions = {reader.identities[index].condition for index in reader.select_arms(self._query)}
        metrics = self._metrics or [*DEFAULT_METRICS, *["forgetting"] * (len(conditions) == 1), self._verdict_metric]
        return reader.get_paired_for_metrics(self._query, list(dict.fromkeys(metrics)))

    def format_markdown_table(self) -> str:
        tests = sorted(self._tests, key=lambda test: test.metric != self._verdict_metric)
        return format_markdown_table(build_paper_table(self._tests, self._names), tests)

    def format_latex_table(self) -> str:
        return format_latex_table(build_paper_table(self._tests, self._names), self._table_label, self._columns)

    def format_methods_section(self) -> str:
        return format_methods_section(self._reader, self._query, self._tests, self._names)

    def format_bibliography(self) -> str:
        """Return the entries that the methods section cites, which include those of the table."""
        return self._names.format_bibliography(find_citation_keys(self.format_methods_section()))

    def render_figure(self, figure: Figure, file_format: Literal["svg", "pdf"]) -> tuple[bytes, str]:
        """Return the file and the caption of `figure`. Raises as `figures.build_plot` does."""
        from cilcore.export.paper import figures  # matplotlib is slow to load.

        plot = figures.build_plot(self._reader, self._query, self._names, figure)
        return figures.render_plot(plot, file_format, self._columns), plot.caption

    def build_archive(self) -> bytes:
        """Return a zip of every file, and of a main.tex that includes them. A comment in it names an omitted figure."""
        study_name = self._reader.spec["name"]
        contents: dict[str, str | bytes] = {
            "table.tex": self.format_latex_table(),
            "methods.tex": self.format_methods_section(),
            "references.bib": self.format_bibliography(),
        }
        inputs = []
        for figure, subject in _ARCHIVE_FIGURES.items():
            try:
                contents[f"{figure}.pdf"], caption = self.render_figure(figure, "pdf")
            except InvalidInput as error:
                inputs.append(f"% The figure {figure} is omitted: {escape_unprintable(error.cause)}.")
                continue
            label = f"{format_label('fig', study_name)}-{figure}"
            contents[f"{figure}.tex"] = _FIGURE_FLOAT.format(figure=figure, caption=escape_latex(caption), label=label)
            inputs.append(rf"Figure~\ref{{{label}}} shows {subject}.\input{{{figure}}}\unskip{{}}")
        contents["main.tex"] = Template(files(__package__).joinpath("main.tex").read_text(encoding="utf-8")).substitute(
            class_options="twocolumn" if self._columns == 2 else "onecolumn",
            layout=_TWO_COLUMN_LAYOUT if self._columns == 2 else "",
            title=format_inline_name(Name(study_name)),
            table_label=self._table_label,
            figures="\n".join(inputs),
        )
        output = io.BytesIO()
        with zipfile.ZipFile(output, "w", zipfile.ZIP_DEFLATED) as archive:
            for name, content in contents.items():
                archive.writestr(name, content)
        return output.getvalue()
