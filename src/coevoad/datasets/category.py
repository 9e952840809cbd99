"""One category of a labeled data set, independent of its layout on disk."""

from dataclasses import dataclass, field
from pathlib import Path


@dataclass(frozen=True)
class Sample:
    path: Path
    is_anomalous: bool
    mask_path: Path | None = None


@dataclass
class Category:
    """The images of one type of part.

    Attributes:
        name: The category's key in results.
        test_samples: The labeled images of the test split.
        reference_paths: The normal images of the training split.
        class_name: The value of `{name}` in prompts. It defaults to `name`.
        problems: Error messages from reading the layout.
    """

    name: str
    test_samples: list[Sample] = field(default_factory=list)
    reference_paths: list[Path] = field(default_factory=list)
    class_name: str = ""
    problems: list[str] = field(default_factory=list)

    def __post_init__(self) -> None:
        self.class_name = self.class_name or self.name

    @property
    def has_masks(self) -> bool:
        return any(sample.mask_path for sample in self.test_samples if sample.is_anomalous)

    def add_sample(self, sample: Sample, split: str) -> None:
        """Skip anomalous images of the "train" split: the standard protocol trains and evaluates on test splits."""
        if split != "train":
            self.test_samples.append(sample)
        elif not sample.is_anomalous:
            self.reference_paths.append(sample.path)

    def count_samples(self) -> dict[str, int]:
        """Return the numbers of normal test images, anomalous test images and existing mask files."""
        anomalous = [sample for sample in self.test_samples if sample.is_anomalous]
        mask_count = sum(sample.mask_path is not None and sample.mask_path.is_file() for sample in anomalous)
        return {"good": len(self.test_samples) - len(anomalous), "defective": len(anomalous), "masks": mask_count}
