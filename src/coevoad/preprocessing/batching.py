"""Batches of tensors: splitting them to bound memory, and records with one row for each view."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, fields, replace
from typing import Self

import torch
from torch import Tensor


def list_chunks(length: int, chunk_size: int) -> list[slice]:
    """Return slices of `chunk_size` rows. An export gets a single slice, since a trace repeats each iteration."""
    if torch.compiler.is_exporting():
        return [slice(0, length)]
    return [slice(start, start + chunk_size) for start in range(0, length, chunk_size)]


@dataclass(frozen=True)
class TensorBatch:
    """A record of tensors that share their first dimension, B."""

    @classmethod
    def concatenate(cls, batches: Sequence[Self]) -> Self:
        if len(batches) == 1:
            return batches[0]
        columns = {name: torch.cat([getattr(batch, name) for batch in batches]) for name in batches[0].get_tensors()}
        return replace(batches[0], **columns)

    @property
    def nbytes(self) -> int:
        return sum(tensor.nbytes for tensor in self.get_tensors().values())

    def select_rows(self, rows: slice | list[int]) -> Self:
        return self.map_tensors(lambda tensor: tensor[rows])

    def split_rows(self, row_counts: Sequence[int]) -> list[Self]:
        if len(row_counts) == 1:
            return [self]
        starts = [sum(row_counts[:index]) for index in range(len(row_counts))]
        return [self.select_rows(slice(start, start + count)) for start, count in zip(starts, row_counts, strict=True)]

    def to(self, device: torch.device | str) -> Self:
        return self.map_tensors(lambda tensor: tensor.to(device))

    def map_tensors(self, function: Callable[[Tensor], Tensor]) -> Self:
        return replace(self, **{name: function(tensor) for name, tensor in self.get_tensors().items()})

    def get_tensors(self) -> dict[str, Tensor]:
        return {field.name: getattr(self, field.name) for field in fields(self)}
