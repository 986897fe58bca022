"""How a Winograd convolution is cut into steps, and how each lays out its planes."""

from typing import NamedTuple

from fnn_kernels.blocks.loops import (
    LINE_FLOATS,
    Cover,
    Index,
    cdiv,
    odd_lines,
    round_up,
)
from fnn_kernels.blocks.narrow import Format
from fnn_kernels.spatial.convolution.channels import Channels
from fnn_kernels.spatial.convolution.winograd import integers
from fnn_kernels.spatial.convolution.winograd.algorithms import Algorithm
from fnn_kernels.spatial.convolution.winograd.transforms import (
    Planes,
)


class Plan(NamedTuple):
    """How to block one convolution.

    Attributes:
        tiles: The tiles in a step.
        height: The rows of a register tile.
        chunk: The input channels summed in registers. It alone affects the order of the sum.
        block: The panels in a step, within a group.
        sweep: The panels whose products are kept at once.
        in_advance: Whether the kernel is transformed once beforehand, rather than by each step.
        format: ``FLOAT32`` or ``INT16``. For that, a chunk is even unless it is the only one.
    """

    algorithms: tuple[Algorithm, Algorithm]
    channels: Channels
    tiles: Cover
    height: int
    chunk: Cover
    block: Cover
    sweep: int
    in_advance: bool
    format: Format

    @property
    def slots(self) -> int:
        return round_up(self.tiles.size, self.height)

    @property
    def words(self) -> int:
        """In a chunk."""
        return cdiv(self.chunk.size, self.format.group)

    @property
    def length(self) -> int:
        """The values in those words: the chunk's, and then a zero if that leaves half a word."""
        return self.words * self.format.group

    @property
    def input_planes(self) -> Planes:
        return Planes.of(self.algorithms, self.slots * self.words)

    @property
    def tile_planes(self) -> Planes:
        """One tile's chunk, on its way to int16."""
        return Planes(*self.input_planes[:2], round_up(self.chunk.size, LINE_FLOATS))

    @property
    def kernel_words(self) -> int:
        """In one plane of a panel's chunk, as it is multiplied."""
        if self.format.is_integer:
            return odd_lines(integers.packed_size(self.length, self.channels.width))
        return self.kernel_planes.pitch

    def repeated(self, index: Index) -> Index:
        """How many of a chunk's channels the one before has covered."""
        return self.chunk.size - self.chunk.fresh(index)

    @property
    def kernel_planes(self) -> Planes:
        return Planes.of(self.algorithms, self.length * self.channels.width)

    @property
    def product_planes(self) -> Planes:
        return Planes.of(self.algorithms, self.sweep * self.slots * self.channels.width)
