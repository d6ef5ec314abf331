"""Results go to standard output, progress to standard error. User text is never parsed as markup."""

import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from time import monotonic

import orjson
from rich import box
from rich.console import Console
from rich.progress import Progress, TimeElapsedColumn
from rich.table import Table
from rich.text import Text

PLAIN_PROGRESS_PERIOD_S = 10

stdout = Console(markup=False, emoji=False, highlight=False, width=None if sys.stdout.isatty() else 200)
stderr = Console(markup=False, emoji=False, highlight=False, stderr=True)


def print_json(result: object) -> None:
    """Print `result`, which may contain NumPy values, as JSON. NaN becomes null."""
    document = orjson.dumps(result, option=orjson.OPT_INDENT_2 | orjson.OPT_SERIALIZE_NUMPY)
    sys.stdout.flush()
    sys.stdout.buffer.write(document + b"\n")  # JSON is UTF-8 in every locale.
    sys.stdout.buffer.flush()


def print_table(title: str, header: Sequence[str], rows: Iterable[Sequence[str]]) -> None:
    """Print a table to standard output, wrapping long cells."""
    table = Table(*header, title=Text(title), title_justify="left", box=box.SIMPLE_HEAD)
    for column in table.columns:
        column.overflow = "fold"
    for row in rows:
        table.add_row(*map(Text, row))
    stdout.print(table)


def print_message(message: str) -> None:
    """Print a status message to standard error without wrapping it."""
    stderr.print(message, soft_wrap=True)


@contextmanager
def show_progress(description: str) -> Iterator[Callable[[float, float], None]]:
    """Yield a `(done, total)` callback that draws a bar or, without a terminal, prints periodic lines."""
    columns = (*Progress.get_default_columns(), TimeElapsedColumn())
    with Progress(*columns, console=stderr, transient=True, disable=not stderr.is_terminal) as bar:
        task = bar.add_task(description, total=None)
        last_print_s = monotonic()

        def update_progress(done: float, total: float) -> None:
            nonlocal last_print_s
            bar.update(task, completed=done, total=total)
            if bar.disable and total and monotonic() - last_print_s > PLAIN_PROGRESS_PERIOD_S:
                last_print_s = monotonic()
                remaining_s = bar.tasks[task].time_remaining
                stderr.print(
                    f"{description}: {done / total:.0%}"
                    + (f", {remaining_s:.0f} s left" if remaining_s else "")
                )

        if bar.disable:
            stderr.print(f"{description} ...")
        yield update_progress
