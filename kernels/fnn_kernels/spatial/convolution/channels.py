"""How a convolution's channels are cut into panels, and its kernel packed to match."""

from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.experimental import pallas as pl

from fnn_kernels.blocks import register_tile
from fnn_kernels.blocks.loops import Cover, Index, cdiv, minimum, unravel
from fnn_kernels.blocks.narrow import FLOAT32, Format
from fnn_kernels.linear.packed import pack


class Channels(NamedTuple):
    """The channels that a pass reads and writes. A panel is one tile's worth of the latter.

    Attributes:
        depth: The channels read, in each group.
        cover: The panels within each group.
        format: How the direct and scatter kernels multiply: ``FLOAT32`` or ``BFLOAT16``.
    """

    groups: int
    depth: int
    cover: Cover
    format: Format = FLOAT32

    @classmethod
    def of(cls, read: int, written: int, groups: int) -> "Channels":
        return cls(groups, read // groups, register_tile.panels(written // groups))

    @property
    def words(self) -> int:
        """In ``depth``. Channel ``c`` shares its word with channel ``c + depth // 2``."""
        return cdiv(self.depth, self.format.group)

    @property
    def width(self) -> int:
        return self.cover.size

    @property
    def panels(self) -> int:
        return self.groups * self.cover.blocks

    @property
    def written(self) -> int:
        return self.groups * self.cover.total

    @property
    def read(self) -> int:
        return self.groups * self.depth

    def column(self, panel: Index) -> Index:
        """The first channel that a panel writes."""
        group, within = unravel(panel, (self.groups, self.cover.blocks))
        return group * self.cover.total + self.cover.start(within)

    def part(self, panel: Index) -> Any:
        return pl.ds(self.column(panel), self.width)

    def source(self, panel: Index) -> Index:
        """The first channel that a panel reads."""
        return unravel(panel, (self.groups, self.cover.blocks))[0] * self.depth

    def span(self, panels: int) -> int:
        """The most channels that so many neighbouring panels read."""
        groups = cdiv(panels - 1, self.cover.blocks) + 1
        return min(self.read, groups * self.depth)

    def span_start(self, first: Index, panels: int) -> Index:
        spare = self.read - self.span(panels)
        return spare and minimum(self.source(first), spare)


def pack_kernel(kernel: Array, channels: Channels, *, transpose: bool = False) -> Array:
    """``[panels, taps, words, width]``.

    With ``transpose``, for a pass from outputs to inputs, whose depth must fill its words.
    """
    depth = channels.words * channels.format.group
    if depth > channels.depth:  # The middle channel is in two words, and must count only once.
        kernel = jnp.insert(kernel, channels.words, 0, axis=2)
    height, width, inputs, outputs = kernel.shape
    taps, matrix = height * width, kernel.reshape(-1, outputs)
    group, start = np.arange(channels.groups)[:, None, None], channels.cover.starts()[:, None]
    rows, columns = np.arange(taps) * inputs, group * channels.cover.total + start
    if transpose:
        rows, columns = start + rows, group * depth
    elif channels.format == FLOAT32:  # One block holds all the taps.
        rows, depth = rows[:1], len(matrix)
    packed = pack(
        matrix, rows, columns, depth, channels.width, transpose=transpose, format=channels.format
    )
    return packed.reshape(channels.panels, taps, channels.words, channels.width)


def transpose_kernel(kernel: Array, groups: int) -> Array:
    """Flips the window, and exchanges the input and output channels within each group."""
    *window, inputs, outputs = kernel.shape
    split = jnp.flip(kernel, range(len(window))).reshape(*window, inputs, groups, outputs // groups)
    return split.swapaxes(-1, -3).reshape(*window, outputs // groups, groups * inputs)


def transpose_by_packing(kernel: Array, groups: int) -> Array:
    """``transpose_kernel``, several times faster than XLA does it."""
    if groups > 1:
        return transpose_kernel(kernel, groups)
    *window, inputs, outputs = kernel.shape
    matrix = kernel.reshape(-1, outputs)
    rows = np.arange(0, len(matrix), inputs)[::-1]
    packed = pack(matrix, rows, np.array(0), outputs, inputs, transpose=True)
    return packed.reshape(*window, outputs, inputs)
