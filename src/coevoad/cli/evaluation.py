"""The commands `evaluate` and `study`."""

import json
from pathlib import Path
from typing import Annotated, Literal

from typer import Argument, Exit, Option

import coevoad
from coevoad.cli import options
from coevoad.cli.output import print_message

_STUDY_NAMES_HELP = (
    "all, or a comma-separated list of: main, control, seeds, budget, components, transfer, routing, donors, "
    "selection, geometry, cost, pictures."
)


def evaluate_model(
    target: options.Target,
    model: options.Model = "default",
    use_control: Annotated[bool, Option("--control", help="The same as --rules control.")] = False,
    rules: Annotated[
        Literal["model", "control", "fixed", "none"], Option("--rules", help="Use the model's rules, or a baseline.")
    ] = "model",
    shots: Annotated[
        int | None, Option("--shots", metavar="N", help="Adapt to each part's first N good training images.")
    ] = None,
    defects: Annotated[
        int | None,
        Option("--defects", metavar="N", help="Also adapt to N defective test images, and exclude them from the test."),
    ] = None,
    is_unlabeled: Annotated[
        bool, Option("--unlabelled", help="Adapt to the test images, without their labels.")
    ] = False,
    false_reject: options.FalseReject = None,
    missed: options.Missed = None,
    protocol: options.Protocol = "standard",
    precision: options.Precision = "auto",
    bits: options.Bits = None,
    value_range: options.ValueRange = None,
    output_directory: options.OutputDirectory = None,
    write_maps: Annotated[
        bool, Option("--maps", help="Also write each anomaly map to --out, as a float32 TIFF file.")
    ] = False,
    as_json: options.Json = False,
) -> None:
    """Compute a model's error rates and metrics on labeled images."""
    if use_control and rules not in ("model", "control"):
        raise coevoad.CoevoadError(f"choose --control or --rules {rules}, not both")
    evaluation = coevoad.evaluate(
        target,
        model,
        rules="control" if use_control else rules,
        shots=shots,
        defects=defects,
        unlabelled=is_unlabeled,
        false_reject=false_reject,
        missed=missed,
        protocol=protocol,
        precision=precision,
        bits=bits,
        value_range=value_range,
        out=output_directory,
        maps=write_maps,
    )
    if as_json:
        print(json.dumps(evaluation.to_dict()))
        for message in (*evaluation.warnings, *(f"{error['path']}: {error['error']}" for error in evaluation.errors)):
            print_message(message)
    else:
        evaluation.to_report().show()
    if output_directory is not None:
        print_message(f"Report: {output_directory / 'evaluation.html'}")
    if evaluation.errors:
        raise Exit(1)


def run_studies(
    study_names: Annotated[str, Argument(metavar="KIND", help=_STUDY_NAMES_HELP)],
    source: options.Source,
    target: options.Target,
    model: options.Model = "default",
    output_directory: Annotated[
        Path, Option("--out", metavar="DIR", help="The output directory for KIND.json and KIND.html.")
    ] = Path("coevoad-study"),
    seed_count: Annotated[int, Option("--seeds", min=1, help="The number of search seeds.")] = 3,
    config: options.Config = None,
    protocol: options.Protocol = "standard",
) -> None:
    """Run one or more of the paper's experiments."""
    reports = coevoad.study(
        study_names, source, target, model, out=output_directory, seeds=seed_count, config=config, protocol=protocol
    )
    for name, report in reports.items():
        report.show()
        print_message(f"Report: {output_directory / name}.html")
