"""The commands `demo`, `detect`, `adapt` and `thresholds`."""

import json
from collections import Counter
from collections.abc import Iterable
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Exit, Option

import coevoad
from coevoad.cli import options
from coevoad.cli.output import format_row, print_message


def run_demo(
    output_directory: Annotated[
        Path, Option("--out", metavar="DIR", help="The output directory for the images, models and reports.")
    ] = Path("coevoad-demo"),
    model: options.Model = "default",
    seed: options.Seed = 0,
) -> None:
    """Adapt and evaluate a model on each of four synthetic products, and write a report."""
    _print_rows(coevoad.run_demo(output_directory, model, seed), output_directory)


def detect_images(
    paths: Annotated[
        list[Path], Argument(metavar="PATH...", help="Image files, or directories to search recursively.")
    ],
    name: options.Name = None,
    model: options.Model = "default",
    output_directory: options.OutputDirectory = None,
    as_json: options.Json = False,
    precision: options.Precision = "auto",
    tile_size: options.Tile = None,
    ignore_mask: options.IgnoreMask = None,
    bits: options.Bits = None,
    value_range: options.ValueRange = None,
    overwrite: options.Overwrite = False,
    ray_address: options.Ray = None,
    is_strict: Annotated[bool, Option("--strict", help="Exit with status 3 if any part does not pass.")] = False,
) -> None:
    """Print each image's score, verdict and defective regions."""
    detector = coevoad.load(
        model, precision=precision, tile=tile_size, ignore=ignore_mask, bits=bits, value_range=value_range
    )
    rows = coevoad.detect_files(detector, paths, name, out=output_directory, overwrite=overwrite, ray=ray_address)
    _print_rows(rows, output_directory, as_json, is_strict)


def adapt_model(
    directory: Annotated[
        Path,
        Argument(
            metavar="DIR",
            help="A directory of good images, or one with good/ and bad/. good/NAME/ holds examples of the "
            "acceptable mark NAME. At most 1,000 images.",
        ),
    ],
    output_directory: options.OutputModel,
    name: options.Name = None,
    model: options.Model = "default",
    false_reject: options.FalseReject = None,
    missed: options.Missed = None,
    is_unlabeled: Annotated[
        bool, Option("--unlabelled", help="Treat the images as unlabeled: some of them may be defective.")
    ] = False,
    include_outliers: Annotated[
        bool, Option("--keep-odd", help="Also use good images that score as outliers, which are otherwise excluded.")
    ] = False,
    reset_samples: Annotated[bool, Option("--afresh", help="Discard the examples stored in --model.")] = False,
    precision: options.Precision = "auto",
    tile_size: options.Tile = None,
    ignore_mask: options.IgnoreMask = None,
    bits: options.Bits = None,
    value_range: options.ValueRange = None,
    overwrite: options.Overwrite = False,
) -> None:
    """Adapt a model to example images of one part, or add examples to an adapted model."""
    from coevoad.adaptation.thresholds import describe_support
    from coevoad.model.serialization import validate_destination

    validate_destination(output_directory, overwrite)
    detector = coevoad.load(
        model, precision=precision, tile=tile_size, ignore=ignore_mask, bits=bits, value_range=value_range
    )
    adapted = detector.adapt(
        directory,
        name,
        false_reject=false_reject,
        missed=missed,
        unlabelled=is_unlabeled,
        keep_odd=include_outliers,
        afresh=reset_samples,
    )
    adapted.save(output_directory, overwrite)
    print_message(describe_support(adapted.model))
    if adapted.model.ignore_mask:
        print_message(adapted.model.ignore_mask.describe_coverage())
    print_message(f"Saved {output_directory}: {adapted.model.config.setting}")


def configure_thresholds(
    model: options.Model = "default",
    review: Annotated[float | None, Option("--review", help="A score at or above this does not pass.")] = None,
    fail: Annotated[float | None, Option("--fail", help="A score at or above this fails.")] = None,
    region: Annotated[
        float | None, Option("--region", help="The anomaly map's threshold for extracting regions.")
    ] = None,
    false_reject: options.FalseReject = None,
    missed: options.Missed = None,
    output_directory: options.EditedModel = None,
    overwrite: options.Overwrite = False,
) -> None:
    """Print a model's thresholds, or change them without refitting."""
    from coevoad.adaptation.thresholds import describe_support
    from coevoad.model.serialization import save_edit

    edited_model = coevoad.load(model).with_thresholds(review, fail, region, false_reject, missed).model
    if any(value is not None for value in (review, fail, region, false_reject, missed, output_directory)):
        save_edit(edited_model, model, output_directory, overwrite)
    if false_reject or missed:
        print_message(describe_support(edited_model))
    print(edited_model.config.thresholds.model_dump_json())


def _print_rows(
    rows: Iterable[dict[str, Any]], output_directory: Path | None, as_json: bool = False, is_strict: bool = False
) -> None:
    """Print `rows` and a summary. Exit with 1 if a row is an error, else with 3 if `is_strict` and one did not pass."""
    counts: Counter[str] = Counter()
    rule_descriptions = set()
    for row in rows:
        print(json.dumps(row) if as_json else format_row(row), flush=True)
        counts[row.get("verdict", "error")] += 1
        if "rule" in row and not as_json:
            rule_descriptions.add(
                f'Normal rule: "{row["rule"]["normal"]}". Abnormal rule: "{row["rule"]["abnormal"]}".'
            )
    if len(rule_descriptions) == 1:  # The demo's rows have several parts, each with different rules.
        print_message(*rule_descriptions)
    verdicts = ("pass", "review", "fail", "error")
    print_message(", ".join(f"{counts[verdict]} {verdict}" for verdict in verdicts if counts[verdict]))
    if output_directory is not None:
        print_message(f"Report: {output_directory / 'report.html'}")
    if counts["error"]:
        raise Exit(1)
    if is_strict and (counts["review"] or counts["fail"]):
        raise Exit(3)
