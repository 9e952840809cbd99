"""The `export` command."""

from pathlib import Path
from typing import Annotated, Literal

from typer import Option

import coevoad
from coevoad.cli import options
from coevoad.cli.output import print_message


def export_model(
    output_path: Annotated[Path, Option("--out", metavar="FILE.onnx", help="The ONNX file to write.")],
    model: options.Model = "default",
    name: options.Name = None,
    size: Annotated[
        tuple[int, int] | None,
        Option("--size", metavar="WIDTH HEIGHT", help="The input image size, if the model does not store one."),
    ] = None,
    precision: Annotated[
        Literal["fp32", "int8"], Option("--precision", help="int8 gives a smaller and faster file.")
    ] = "fp32",
    overwrite: options.Overwrite = False,
) -> None:
    """Export a model for one part as a single ONNX file."""
    coevoad.export(output_path, model, name, size=size, precision=precision, overwrite=overwrite)
    print_message(f"Saved {output_path}")
