"""Escapes text for LaTeX, and estimates its width to wrap it."""

import re
import unicodedata
from collections.abc import Iterable

from cilcore.export.paper.names import Name
from cilcore.stats.formatting import escape_unprintable

PROVIDE_CITEP = r"\providecommand{\citep}{\cite}"
"""natbib's \\cite has no brackets, and other styles have no \\citep."""

_GREEK = "alpha beta gamma delta epsilon zeta eta theta iota kappa lambda mu nu xi pi rho sigma tau phi chi psi omega"
_MATH_COMMANDS = (
    dict(zip("αβγδεζηθικλμνξπρστφχψω", _GREEK.split(), strict=True))
    | {"Δ": "Delta", "Σ": "Sigma", "Ω": "Omega", "±": "pm", "≤": "leq", "≥": "geq", "→": "rightarrow"}
    | {"↓": "downarrow", "\N{MULTIPLICATION SIGN}": "times"}
)
_ESCAPES = str.maketrans(
    {character: "\\" + character for character in "&%$#_{}"}
    | {character: "{" + character + "}" for character in "[*"}  # At the start of a row they would be arguments of \\.
    | {character: f"$\\{command}$" for character, command in _MATH_COMMANDS.items()}
    | {
        "\\": r"\textbackslash{}",
        "~": r"\textasciitilde{}",
        "^": r"\textasciicircum{}",
        "<": r"\textless{}",
        ">": r"\textgreater{}",
        "|": r"\textbar{}",
        "`": r"\`{}",
        "†": r"$^\dagger$",
        "²": "$^2$",
    }
)
# The characters that pdfLaTeX supports in its default font encoding.
_SUPPORTED_CHARACTER = re.compile("[À-ÏÑ-Ýß-ïñ-ýÿ-ăĆ-ďĒ-ėĚ-ĥİıĹ-ľŁ-ňŌ-ťŨ-űŴ-ž\u2013\u2014\u2018\u2019“”…]")

# In points, for Computer Modern at \footnotesize, which is wider than Times.
_CHARACTER_WIDTHS = (
    dict.fromkeys("fijl.,:;'![] ", 2.7)
    | dict.fromkeys("Irst-()_", 3.3)
    | dict.fromkeys("acegkoqvxyz0123456789/", 4.3)
    | dict.fromkeys("bdhnpu", 4.7)
    | dict.fromkeys("MW@", 8.7)
)
_DEFAULT_CHARACTER_WIDTH = 6.4


def escape_latex(text: str) -> str:
    escaped = unicodedata.normalize("NFC", escape_unprintable(text)).translate(_ESCAPES)
    escaped = re.sub(r"-(?=-)", "-{}", escaped)  # Otherwise -- would become a dash.
    return re.sub(r"[^ -~]", lambda match: _escape_non_ascii(match[0]), escaped)


def _escape_non_ascii(character: str) -> str:
    """Print a question mark for a `character` that would stop pdfLaTeX. XeLaTeX and LuaLaTeX print the character."""
    if _SUPPORTED_CHARACTER.match(character):
        return character
    return rf"{{\ifdefined\Umathchar {character}\else?\fi}}"


def format_citation(citation_keys: Iterable[str]) -> str:
    keys = ",".join(citation_keys)
    return rf"~\citep{{{keys}}}" if keys else ""


def find_citation_keys(latex: str) -> list[str]:
    return [key for keys in re.findall(r"\\citep\{([^\\}]+)\}", latex) for key in keys.split(",")]


def format_inline_name(name: Name, is_cited: bool = False) -> str:
    """Format `name` for a paragraph. A long word may break after punctuation, or after 8 other characters."""
    pieces = re.split(r"(\S{17,})", name.text)
    text = "".join(
        r"\allowbreak{}".join(map(escape_latex, re.findall("[^-_./]{1,8}[-_./]?|.", piece)))
        if index % 2
        else escape_latex(piece)
        for index, piece in enumerate(pieces)
    )
    return text + format_citation(name.citation_keys if is_cited else ())


def format_label(prefix: str, study_name: str) -> str:
    """Return a LaTeX label that includes `study_name`, so that one paper can include several studies."""
    return f"{prefix}:{'-'.join(re.findall('[a-z0-9]+', study_name.lower()))[:60] or 'results'}"


def measure_text(text: str) -> float:
    return sum(_CHARACTER_WIDTHS.get(character, _DEFAULT_CHARACTER_WIDTH) for character in text)


def wrap_text(text: str, max_width: float) -> list[str]:
    """Wrap `text` after spaces and punctuation. Only words of over 15 characters are split."""
    word_pattern = r"B\d+ Inc\d+,? *|[^ +,]{1,15}(?:[ +,]+|$)|[^ +,]{1,15}[-=_.]|."
    words = re.findall(word_pattern, escape_unprintable(text))
    lines = pack_bins(((word, measure_text(word)) for word in words), max_width + measure_text(" "))
    return ["".join(line).strip() for line in lines] or [""]


def pack_bins[Item](sized_items: Iterable[tuple[Item, float]], capacity: float) -> list[list[Item]]:
    """Pack the items in order (next fit). An item larger than `capacity` gets a separate bin."""
    bins: list[list[Item]] = []
    remaining = 0.0
    for item, size in sized_items:
        if not bins or size > remaining:
            bins.append([])
            remaining = capacity
        bins[-1].append(item)
        remaining -= size
    return bins
