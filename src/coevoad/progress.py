"""Progress bars on standard error, shown only in a terminal."""

import sys
from collections.abc import Iterable, Iterator, Sized

from rich.console import Console
from rich.progress import MofNCompleteColumn, Progress

console = Console(stderr=True, markup=False, highlight=False, emoji=False, soft_wrap=True)


def track_progress[Item](items: Iterable[Item], description: str, total: int | None = None) -> Iterator[Item]:
    """Yield `items` while showing a progress bar. `total` is used only if `items` has no length."""
    columns = (*Progress.get_default_columns(), MofNCompleteColumn())
    total = len(items) if isinstance(items, Sized) else total
    with Progress(
        *columns, console=console, transient=True, disable=not console.is_terminal, redirect_stdout=sys.stdout.isatty()
    ) as progress:
        yield from progress.track(items, total, description=description)
