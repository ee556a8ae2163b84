"""Detection of columns that may be tasks, metrics, settings or datasets, in a table with one column per arm."""

import re
from collections import defaultdict
from collections.abc import Sequence

from cilcore.stats.tables.cells import normalize_column_name

_TASK_NOUN = r"(t|tasks?|steps?|sessions?|stages?|phases?|exp|experiences?|increments?|epochs?|rounds?|class(es)?)"
_NUMBERED_TASK = re.compile(rf"(^|_)({_TASK_NOUN}_?\d+|\d+(st|nd|rd|th)?_?{_TASK_NOUN})(_|$)|^[\d_]+$")
_DATASET = re.compile(
    r"(split|seq|tiny|mini|fashion|permuted)?_?(cifar|imagenet|mnist|cub|core50|svhn|vtab)[\d_]*[ar]?"
)
_METRIC_OR_SETTING = re.compile(
    r"acc|accuracy|top\d*|f1|auc|precision|recall|score|loss|err|error|forg|forgetting|forget|fgt|bwt|fwt|aia|transfer"
    r"|backward|forward|adaptation|rate|taw|tag|old|new|last|final|incremental|inc|avg|average|mean|sd|std|train|test"
    r"|val|validation|time|runtime|duration|seconds|params|parameters|memory|bytes|exemplars|buffer|batch|size|lr"
    r"|tasks?|steps?|epochs?|session|classes|id|index|unnamed|timestamp"
)
_NUMBER = re.compile(r"\d{1,9}")
_NUMBERED_ARM = re.compile("arm|method|approach|algorithm|model")
_MIN_SERIES_LENGTH = 3


def find_ambiguous_headers(headers: Sequence[str]) -> list[str]:
    """Return the `headers` that may name something other than an arm, in their original order."""
    ambiguous: set[str] = set()
    by_subject: dict[str, dict[str, str]] = defaultdict(dict)
    by_stem: dict[str, dict[int, str]] = defaultdict(dict)
    for header in headers:
        key = normalize_column_name(header)
        words = re.sub(r"(top|unnamed)_\d+", r"\1", key).split("_")
        subject = "_".join(word for word in words if not _METRIC_OR_SETTING.fullmatch(word))
        if (key and not subject) or _NUMBERED_TASK.search(key) or _DATASET.fullmatch(key):
            ambiguous.add(header)
        by_subject[subject][key] = header
        if (numbers := _NUMBER.findall(key)) and not _NUMBERED_ARM.search(key):
            by_stem[_NUMBER.sub("", key)][int(numbers[-1])] = header
    for metrics in by_subject.values():  # Such as icarl_acc and icarl_forgetting.
        if len(metrics) > 1:
            ambiguous.update(metrics.values())
    for series in by_stem.values():  # Such as A_1, A_2 and A_3.
        if max(series) - min(series) + 1 == len(series) >= _MIN_SERIES_LENGTH:
            ambiguous.update(series.values())
    return [header for header in headers if header in ambiguous]
