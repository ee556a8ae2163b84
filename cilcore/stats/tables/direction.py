"""Inference of a metric's direction (lower or higher is better) from its column header."""

import re

from cilcore.errors import InvalidInput
from cilcore.stats.tables.cells import normalize_text

_LOWER_MARKER = re.compile(r"[↓⬇▼⇓]|\\downarrow|&darr;|(lower|smaller|less)[ _](is[ _])?better")
_HIGHER_MARKER = re.compile(r"[↑⬆▲⇑]|\\uparrow|&uarr;|(higher|larger|more)[ _](is[ _])?better")
_LOWER_METRIC = re.compile(
    r"forget\w*|forgot\w*|a?fgt|af|fm|err|errors?|loss|nll|ece|mse|rmse|mae|fid|perplexity|intransigence|regret|pd|drop"
    r"|time|runtime|duration|seconds|latency|flops|bytes|parameters"
)
_HIGHER_METRIC = re.compile(r"acc|accuracy|precision|recall|auc|auroc|bwt|fwt|transfer|retention|reduction")


def is_lower_better(header: str) -> bool:
    """Use an explicit marker such as an arrow if `header` has one, else known metric names. Default to False."""
    text = normalize_text(header)
    lower = bool(_LOWER_MARKER.search(text))
    higher = bool(_HIGHER_MARKER.search(text))
    if lower == higher:
        words = [word.lower() for word in re.findall("[A-Z]?[a-z]+|[A-Z]+(?![a-z])", header)]
        lower = any(map(_LOWER_METRIC.fullmatch, words))
        higher = any(map(_HIGHER_METRIC.fullmatch, words))
    if lower and higher:
        raise InvalidInput(
            "table", f"{header!r} has an ambiguous direction; pass --lower-is-better or --higher-is-better"
        )
    return lower
