"""Views that read like a matrix's ref, so that packing computes and converts as it goes."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array
from jax.experimental import pallas as pl

from fnn_kernels.blocks.loops import Cover, Index, Ref, cdiv, minimum
from fnn_kernels.blocks.narrow import Format
from fnn_kernels.blocks.precision import wide

Place = tuple[Any, Any]  # A row or a `pl.ds` of rows, and a `pl.ds` of columns.


def broadcast_load(ref: Ref | None, place: Place) -> Array | None:
    """A part of a matrix that ``ref`` broadcasts to. Half precision is widened."""
    if ref is None:
        return None
    index = [
        part if size > 1 else pl.ds(0, 1) if isinstance(part, pl.Slice) else 0
        for size, part in zip(ref.shape, place[2 - len(ref.shape) :], strict=True)
    ]
    values = wide(ref[tuple(index)])
    return values[None] if values.ndim == 1 and isinstance(place[0], pl.Slice) else values


@dataclasses.dataclass(frozen=True)
class Formula:
    """The matrix ``function(*refs)``, for an elementwise function. The first ref has its shape."""

    function: Callable[..., Array]
    refs: Sequence[Ref | None]

    def __getitem__(self, place: Place) -> Array:
        return self.function(*(broadcast_load(ref, place) for ref in self.refs))


class Stretches(NamedTuple):
    """Cuts a sum into stretches of so many words.

    A stretch is ``format.group`` runs of ``words`` values, and a word holds one value of each run.
    """

    format: Format
    depth: int
    words: int

    @classmethod
    def whole(cls, format: Format, depth: int) -> "Stretches":
        return cls(format, depth, cdiv(depth, format.group))

    @property
    def values(self) -> Cover:
        """The values of each stretch."""
        return Cover(self.depth, min(self.depth, self.words * self.format.group))

    @property
    def blocks(self) -> int:
        return self.values.blocks

    def runs(self, stretch: Index) -> list[tuple[Index, Index | None]]:
        """Where each run starts. One that would pass the end moves back, by the second number."""
        group, last = self.format.group, self.depth - self.words
        runs = []
        for run in range(group):
            start = (stretch * group + run) * self.words
            if ((self.blocks - 1) * group + run) * self.words <= last:
                runs.append((start, None))
            else:
                runs.append((moved := minimum(start, last), start - moved))
        return runs


@dataclasses.dataclass(frozen=True)
class Words:
    """One stretch of a factor as packed words: ``words[k, columns]``, or ``words[rows, ks]``.

    Attributes:
        source: A matrix's ref, or a `Formula`.
        axis: The axis of ``source`` that is summed. Along it, this view counts words.
        scale: For an integer format, takes the values and their index along the other axis.
    """

    source: Any
    axis: int
    stretches: Stretches
    stretch: Index = 0
    scale: Callable[[Array, Any], Array] | None = None

    def __getitem__(self, place: Place) -> Array:
        format, along, across = self.stretches.format, place[self.axis], place[1 - self.axis]
        is_slice = isinstance(along, pl.Slice)
        first, parts = along.start if is_slice else along, []
        for start, repeated in self.stretches.runs(self.stretch):
            run = pl.ds(start + first, along.size) if is_slice else start + first
            values = self.source[(across, run) if self.axis else (run, across)]
            # Narrow formats take these as zeros, and float32 skips them, as zero times inf is NaN.
            if repeated is not None and format.group > 1:
                k = first + jnp.arange(along.size, dtype=jnp.int32) if is_slice else first
                k = k[:, None] if is_slice and not self.axis else k
                values = jnp.where(k >= repeated, values, 0)
            parts.append(self.scale(wide(values), across) if self.scale else values)
        return format.pack(parts)
