"""Terminal output in which user-provided text is never interpreted as markup or as an escape sequence."""

from rich.console import Console
from rich.text import Text

from cilcore.stats.formatting import MISSING, escape_unprintable


def print_message(console: Console, text: str, style: str = "") -> None:
    console.print(to_literal_text(console, text), style=style, soft_wrap="://" in text)  # Never break a URL.


def to_literal_text(console: Console, text: object) -> Text:
    """Escape control characters, and characters that the console's encoding lacks."""
    return Text(escape_unprintable(text).encode(console.encoding, "backslashreplace").decode(console.encoding))


def format_duration(seconds: float | None) -> str:
    if seconds is None:
        return MISSING
    for unit, length in (("days", 86_400), ("h", 3_600), ("min", 60)):
        if seconds >= 2 * length:
            return f"{seconds / length:.1f} {unit}"
    return f"{seconds:.0f} s"
