"""A generic report of notes, tables and figures, written as JSON and HTML or printed to the terminal."""

import json
from dataclasses import dataclass, field
from typing import Any

from rich.console import Console
from rich.table import Table

from coevoad.io.manifest import OutputManifest
from coevoad.reports.html import format_cell, render_template

_REDIRECTED_CONSOLE_WIDTH = 240


def get_report_file_names(stem: str) -> tuple[str, str]:
    return f"{stem}.json", f"{stem}.html"


@dataclass
class Report:
    """The result of a study, or of a command that prints tables.

    Attributes:
        tables: Lists of rows, by title. The first row's keys are the column names.
        figures: Data URLs, by title. Only the HTML file includes them.
    """

    title: str
    notes: list[str] = field(default_factory=list)
    tables: dict[str, list[dict[str, Any]]] = field(default_factory=dict)
    figures: dict[str, str] = field(default_factory=dict, repr=False)

    def to_dict(self) -> dict[str, Any]:
        return {"title": self.title, "notes": self.notes, "tables": self.tables}

    def write_files(self, manifest: OutputManifest, stem: str) -> None:
        json_name, html_name = get_report_file_names(stem)
        manifest.write_text(json_name, json.dumps(self.to_dict(), indent=2) + "\n")
        manifest.write_text(html_name, render_template("report.html", report=self))

    def show(self) -> None:
        """Print the title, the notes and the tables that have rows to standard output."""
        console = Console(markup=False, highlight=False, emoji=False)
        if not console.is_terminal:
            console.width = _REDIRECTED_CONSOLE_WIDTH
        console.print(self.title, *self.notes, sep="\n")
        for title, rows in self.tables.items():
            if rows:
                table = Table(title=title, title_justify="left", box=None, pad_edge=False)
                for column in rows[0]:
                    table.add_column(column.replace("_", " "), overflow="fold")
                for row in rows:
                    table.add_row(*map(format_cell, row.values()))
                console.print()
                console.print(table)
