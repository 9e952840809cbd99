"""Options and arguments that several commands share. Options are named explicitly, not after the parameter."""

from pathlib import Path
from typing import Annotated, Literal

from typer import Argument, Option

Model = Annotated[str, Option("--model", metavar="MODEL", help="A model directory or zip file, default, or fast.")]
Name = Annotated[str | None, Option("--name", help="The part's name for the text prompts, such as gasket.")]
Json = Annotated[bool, Option("--json", help="Print JSON.")]
Precision = Annotated[
    Literal["auto", "fp32"],
    Option("--precision", help="auto: the fastest runtime on this machine. fp32: PyTorch in float32."),
]
Protocol = Annotated[
    Literal["standard", "paper", "quick"],
    Option("--protocol", help="standard: masks at their original size. paper: 518 px, sampled PRO. quick: 256 px."),
]
Overwrite = Annotated[bool, Option("--overwrite", help="Replace the files that an earlier run wrote to --out.")]
OutputModel = Annotated[Path, Option("--out", metavar="MODEL", help="The output directory for the new model.")]
EditedModel = Annotated[
    Path | None, Option("--out", metavar="MODEL", help="Save the changed model here instead of editing it in place.")
]
OutputDirectory = Annotated[Path | None, Option("--out", metavar="DIR", help="The output directory for the report.")]
Seed = Annotated[int, Option("--seed", min=0, max=2**32, help="The random seed. The same seed gives the same result.")]
Config = Annotated[
    Path | None, Option("--config", metavar="FILE.toml", help="A TOML file that overrides the preset's settings.")
]
Ray = Annotated[str | None, Option("--ray", metavar="ADDRESS", help="Distribute the work over this Ray cluster.")]
Tile = Annotated[
    int | None, Option("--tile", metavar="PIXELS", help="Split any image larger than this into tiles of this size.")
]
IgnoreMask = Annotated[
    Path | None,
    Option("--ignore", metavar="MASK", help="A mask image whose white pixels are excluded from inspection."),
]
Bits = Annotated[
    int | None, Option("--bits", metavar="N", help="The camera's bit depth, for images with more than 8 bits.")
]
ValueRange = Annotated[
    tuple[float, float] | None,
    Option(
        "--range",
        metavar="LOW HIGH",
        help="The values that map to black and white in images with more than 8 bits, such as height maps.",
    ),
]
FalseReject = Annotated[
    float | None,
    Option(
        "--false-reject",
        metavar="RATE",
        help="The target fraction of good parts that do not pass. Default: the model's stored rate, or else 0.4.",
    ),
]
Missed = Annotated[
    float | None,
    Option(
        "--missed",
        metavar="RATE",
        help="The target fraction of defective parts that pass. It needs defective examples. "
        "Default: the model's stored rate, or else 0.1.",
    ),
]
Source = Annotated[
    Path, Argument(metavar="SOURCE", help="The labeled training data: one part's directory, or a directory of parts.")
]
Target = Annotated[
    Path, Argument(metavar="TARGET", help="The labeled test data: one part's directory, or a directory of parts.")
]
