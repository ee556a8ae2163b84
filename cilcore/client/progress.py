"""A progress bar for a terminal, a log or a notebook."""

import html
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from rich.console import Console

from cilcore.client.terminal import print_message
from cilcore.stats.formatting import escape_unprintable


@contextmanager
def open_progress_bar(estimates_time: bool = True) -> Iterator[Callable[..., None]]:
    """Yield `update_progress(label, completed, total, remark="")`. Without a terminal, it prints a line every 10%."""
    from rich.progress import BarColumn, Progress, TaskProgressColumn, TextColumn, TimeRemainingColumn

    console = Console(stderr=True)
    if console.is_jupyter:
        yield _create_notebook_bar()
        return
    columns = [TextColumn("{task.description}", markup=False), BarColumn(), TaskProgressColumn()]
    columns.append(TimeRemainingColumn() if estimates_time else TextColumn("{task.fields[remark]}", markup=False))
    last_state: list[tuple[str, int] | None] = [None]
    with Progress(*columns, console=console, transient=True, disable=not console.is_terminal) as bar:
        task = bar.add_task("Starting", total=None, remark="")

        def update_progress(label: str, completed: float, total: float, remark: str = "") -> None:
            fraction = completed / total if total else 1
            if last_state[0] and last_state[0][0] != label:
                bar.reset(task)
            if not console.is_terminal and last_state[0] != (label, int(10 * fraction)):
                print_message(console, f"{label} {fraction:.0%} {remark}".rstrip())
            bar.update(
                task,
                description=escape_unprintable(label),
                completed=completed,
                total=total or None,
                remark=escape_unprintable(remark),
            )
            last_state[0] = label, int(10 * fraction)

        yield update_progress


def _create_notebook_bar() -> Callable[..., None]:
    """Use plain HTML, since rich's progress bar requires ipywidgets in a notebook."""
    from IPython.display import display

    handle = display({"text/plain": "Starting"}, raw=True, display_id=True)
    last_text = ""

    def update_progress(label: str, completed: float, total: float, remark: str = "") -> None:
        nonlocal last_text
        fraction = completed / total if total else 1
        if last_text != (text := escape_unprintable(f"{label} {fraction:.0%} {remark}".rstrip())):
            # MathJax interprets dollar signs outside a `code` element.
            bar = f'<progress value="{fraction:.3f}"></progress> <code>{html.escape(last_text := text)}</code>'
            handle.update({"text/html": bar, "text/plain": text}, raw=True)

    return update_progress
