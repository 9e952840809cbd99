"""The commands `data`, `train` and `evolve`."""

import json
from pathlib import Path
from typing import Annotated, Literal

from typer import Argument, Exit, Option

import coevoad
from coevoad.cli import options
from coevoad.cli.output import print_message


def describe_dataset(
    directory: Annotated[Path, Argument(metavar="DIR", help="The data set's root directory.")],
    as_json: options.Json = False,
) -> None:
    """Print a data set's layout, image counts and problems."""
    from coevoad.reports.report import Report

    dataset = coevoad.read_dataset(directory)
    if as_json:
        print(json.dumps(dataset.summarize()))
    else:
        rows = [
            {"part": category.name, **category.count_samples(), "references": len(category.reference_paths)}
            for category in dataset.parts
        ]
        Report(f"Layout: {dataset.layout}", tables={"Test images, and good training images (references)": rows}).show()
    for problem in dataset.problems:
        print_message(f"problem: {problem}")
    if dataset.problems:
        raise Exit(1)


def train_scorer(
    source: options.Source,
    output_directory: options.OutputModel,
    preset: Annotated[
        Literal["default", "fast", "paper"], Option("--preset", help="Selects the backbones, scorer and settings.")
    ] = "default",
    backbones: Annotated[
        list[str] | None,
        Option(
            "--backbone",
            metavar="NAME",
            help="A Hugging Face model name or a directory that replaces the preset's backbone. Repeatable.",
        ),
    ] = None,
    epochs: Annotated[int | None, Option("--epochs", min=1, help="Overrides the preset's number of epochs.")] = None,
    seed: options.Seed = 111,
    config: options.Config = None,
    overwrite: options.Overwrite = False,
    ray_address: options.Ray = None,
) -> None:
    """Train a scorer on a labeled data set."""
    coevoad.train(
        source,
        out=output_directory,
        preset=preset,
        backbone=backbones or (),
        epochs=epochs,
        seed=seed,
        config=config,
        overwrite=overwrite,
        ray=ray_address,
    )
    print_message(f"Saved {output_directory}. It uses the control rules until you run `coevoad evolve`.")


def evolve_rules(
    source: options.Source,
    output_directory: options.OutputModel,
    model: options.Model = "default",
    seed: options.Seed = 111,
    config: options.Config = None,
    overwrite: options.Overwrite = False,
    ray_address: options.Ray = None,
) -> None:
    """Search for the rules that transfer best to other parts."""
    coevoad.evolve(source, model, out=output_directory, seed=seed, config=config, overwrite=overwrite, ray=ray_address)
    print_message(f"Saved {output_directory}")
