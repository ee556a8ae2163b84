"""Formatting of numbers and names for sentences and tables. Imports no heavy library, so the CLI starts quickly."""

import re
from collections.abc import Callable, Sequence
from typing import Any

from rich.filesize import decimal

MISSING = "n/a"
_METRIC_HEADINGS = {"average_incremental_accuracy": "average accuracy", "final_top5_accuracy": "final top-5"}
_UNPRINTABLE = re.compile("[\x00-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff\ufffe\uffff]")


def escape_unprintable(text: object) -> str:
    """Escape control characters, line separators, bidirectional overrides and surrogates in `text`."""
    return _UNPRINTABLE.sub(lambda match: match[0].encode("unicode_escape").decode(), str(text))


def replace_underscores(name: str) -> str:
    return name.replace("_", " ")


def get_metric_heading(metric: str) -> str:
    return _METRIC_HEADINGS.get(metric, replace_underscores(metric))


def format_count(count: int, noun: str) -> str:
    return f"{count:,} {replace_underscores(noun)}{'' if count == 1 else 's'}"


def describe_mean_and_sd(n: int, unit: str, notation: str = "Mean ± SD") -> str:
    """Describe the cells of a table in which the largest sample has `n` units. One unit has no SD."""
    return f"{notation if n > 1 else 'Results'} over {format_count(n, unit)}"


def format_failures(count: int, first_arm: str, first_error: str | None) -> str:
    return f"{format_count(count, 'run')} failed. Arm {first_arm}: {first_error}"


def format_list(names: Sequence[str], limit: int = 5) -> str:
    items = [*names[:limit], f"{len(names) - limit:,} more"] if len(names) > limit + 1 else list(names)
    return " and ".join([", ".join(items[:-1]), items[-1]]) if len(items) > 1 else "".join(items)


def format_number(value: float | None, signed: bool = False) -> str:
    """Format `value` with four decimals, or in scientific notation if it would round to zero or is at least 1e6."""
    if value is None:
        return MISSING
    style = ".4f" if value == 0 or 5e-5 <= abs(value) < 1e6 else ".1e"
    return format(value, "+" + style if signed else style)


def format_size(byte_count: int | None) -> str:
    return MISSING if byte_count is None else decimal(byte_count)


def format_rounded_count(count: int | None) -> str:
    if count is None:
        return MISSING
    return f"{count / 1e6:.1f}M" if count >= 999_500 else f"{count / 1e3:.0f}k" if count >= 10_000 else f"{count:,}"


def format_flops(count: int | None) -> str:
    return f"{count / 1e9:,.1f}G" if count and count >= 999_950_000 else format_rounded_count(count)


def format_duration(seconds: float | None) -> str:
    if seconds is None:
        return MISSING
    return (
        f"{seconds / 3600:.1f} h"
        if seconds >= 6000
        else f"{seconds / 60:.0f} min"
        if seconds >= 600
        else f"{seconds:.3g} s"
    )


COST_COLUMNS: dict[str, tuple[str, Callable[[Any], str]]] = {
    "memory_bytes": ("memory", format_size),
    "parameters": ("params", format_rounded_count),
    "train_seconds": ("train time", format_duration),
    "trainable_parameters": ("trainable", format_rounded_count),
    "total_bytes": ("storage", format_size),
    "inference_flops": ("FLOPs", format_flops),
}
"""Column heading and formatter of each cost field."""


def format_interval(lower: float | None, upper: float | None, signed: bool = False) -> str:
    return MISSING if lower is None else f"[{format_number(lower, signed)}, {format_number(upper, signed)}]"


def format_p_value(p: float | None) -> str:
    if p is None:
        return MISSING
    if p < 1e-300:
        return "<1e-300"
    return f"{p:.4f}" if p >= 1e-3 else f"{p:.1e}"


def format_confidence_level(alpha: float) -> str:
    return f"{100 * (1 - alpha):.10g}%"
