"""The `coevoad` entry point. Commands import their dependencies when they run, so that --help starts quickly."""

import atexit
import gc
import logging
import os
import sys
from collections.abc import Callable

import typer

from coevoad import __version__
from coevoad.cli import evaluation, export, inspection, rules, station, training

# By public command name. Typer shows each function's docstring as its help text.
_COMMANDS: dict[str, Callable[..., None]] = {
    "demo": inspection.run_demo,
    "detect": inspection.detect_images,
    "adapt": inspection.adapt_model,
    "thresholds": inspection.configure_thresholds,
    "data": training.describe_dataset,
    "train": training.train_scorer,
    "evolve": training.evolve_rules,
    "evaluate": evaluation.evaluate_model,
    "study": evaluation.run_studies,
    "watch": station.watch_directory,
    "history": station.list_history,
    "serve": station.serve_http,
    "export": export.export_model,
}

app = typer.Typer(add_completion=False, no_args_is_help=True, pretty_exceptions_enable=False, rich_markup_mode=None)
for command_name, command in _COMMANDS.items():
    app.command(command_name)(command)
app.add_typer(rules.app, name="rules")


def _print_version(is_requested: bool) -> None:
    if is_requested:
        print(__version__)
        raise typer.Exit


@app.callback()
def _parse_global_options(
    _: bool = typer.Option(False, "--version", callback=_print_version, is_eager=True, help="Print the version."),
) -> None:
    """Zero-shot visual inspection: detect and localize defects, using a readable pair of text rules."""


class _ConsoleHandler(logging.Handler):
    """Prints log records through the progress bars' console, so that the two do not overwrite each other."""

    def emit(self, record: logging.LogRecord) -> None:
        from coevoad.progress import console

        console.print(record.getMessage())


_CONSOLE_HANDLER = _ConsoleHandler()


def _skip_final_garbage_collection() -> None:
    """Save the half second that the collector takes to traverse torch's objects at exit."""
    if "triton" not in sys.modules:  # Compilation imports triton, which would report the frozen objects as leaks.
        gc.freeze()


def main() -> None:
    # Idle torch threads would otherwise spin on the cores that OpenVINO needs next.
    os.environ.setdefault("OMP_WAIT_POLICY", "PASSIVE")
    atexit.register(_skip_final_garbage_collection)
    sys.stdout.reconfigure(errors="backslashreplace")  # type: ignore[union-attr]
    logger = logging.getLogger("coevoad")
    logger.setLevel(logging.INFO)
    logger.addHandler(_CONSOLE_HANDLER)
    try:
        app()
    except Exception as error:
        from coevoad.errors import CoevoadError

        if not isinstance(error, CoevoadError | OSError):
            raise
        print(f"error: {error}", file=sys.stderr)
        sys.exit(2)
