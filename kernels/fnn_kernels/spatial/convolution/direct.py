"""Direct convolution: a tile of pixels by a panel of channels, summed over taps and channels."""

from functools import partial

import jax.numpy as jnp
from jax import Array
from jax.experimental import pallas as pl

from fnn_kernels.blocks import register_tile
from fnn_kernels.blocks.loops import (
    LINE_FLOATS,
    Cover,
    Index,
    Ref,
    cdiv,
    divide,
    loop,
    steps_for,
)
from fnn_kernels.compiler import cpu_call, current_cpu, prefetch
from fnn_kernels.spatial.convolution.channels import Channels
from fnn_kernels.spatial.convolution.ending import Ending
from fnn_kernels.spatial.convolution.source import Source
from fnn_kernels.spatial.geometry import Windows
from fnn_kernels.spatial.long_sums import long_product

_LEAST_PIXELS, _MOST_PIXELS = 64, 4096  # In a box.
_PREFETCH_TILES = 2
_FEW_PANELS = 4
_STREAMING_STEPS = 4  # For each core.


def convolve(
    x: Array,
    packed: Array,
    ending: Ending,
    windows: Windows,
    channels: Channels,
    *,
    flipped: bool = False,
) -> list[Array]:
    """The convolution of ``x`` with a packed kernel, whose taps are in reverse order if flipped.

    A narrow format needs ``channels`` to be one group.
    """
    channels = channels._replace(depth=channels.words)  # From here on, a word counts as a channel.
    batch, cpu = len(x), current_cpu()
    pixels = batch * windows.rows.outputs * windows.columns.outputs
    depth, budget = windows.taps * channels.depth, cpu.cache_floats / 3
    steps = steps_for(pixels * (depth + 8) * channels.written / cpu.lanes)

    # A step's weights and inputs stay in cache. Pixels are split first, since that copies nothing
    # twice; channels too when there are few pixels.
    most = budget / depth
    # Where few panels fit, they stream past the box instead, which is then fetched only once.
    streams = most < min(_FEW_PANELS, channels.panels) * channels.width and channels.groups == 1
    if streams:
        most, steps = channels.written, min(steps, _STREAMING_STEPS * cpu.cores)
    cuts = cdiv(steps, max(pixels // _LEAST_PIXELS, 1))
    block = Cover.of(channels.panels, min(most / channels.width, channels.panels / cuts))
    span = channels.span(block.size)
    fitting = budget / (span * windows.rows.stride * windows.columns.stride)
    wanted = min(fitting, pixels / cdiv(steps, block.blocks), _MOST_PIXELS)
    source = Source.of(x, windows, max(wanted, _LEAST_PIXELS), span, channels.format, 3)

    offsets = source.depth_offsets(channels.depth).reshape(windows.taps, -1)
    shape = pixels, channels.written
    results = cpu_call(
        partial(_direct_kernel, source, channels, block, streams, ending.options),
        ending.types(x.dtype, *shape),
        grid=(block.blocks, source.boxes.total),
        scratch_shapes=source.scratch_shapes(),
    )(
        x.reshape(-1),
        packed.reshape(channels.panels, depth, channels.width),
        (offsets[::-1] if flipped else offsets).ravel(),
        *ending.arrays(*shape),
    )
    return [y.reshape(batch, *windows.output_size, channels.written) for y in results]


def _direct_kernel(
    source: Source,
    channels: Channels,
    block: Cover,
    streams: bool,
    ending: Ending,
    x_ref: Ref,
    packed_ref: Ref,
    offsets_ref: Ref,
    *refs: Ref,
) -> None:
    target, (patch_ref, table_ref) = ending.bind(refs)
    first = pl.program_id(0) * block.size
    panels = block.fresh(pl.program_id(0))
    channel = channels.span_start(first, block.size)
    source_ref, origin, pixels = source.open(x_ref, patch_ref, table_ref, pl.program_id(1), channel)
    height = register_tile.tile_rows(channels.width, source.boxes.pixels)
    depth, pace = offsets_ref.shape[0], cdiv(channels.width, cdiv(source.boxes.pixels, height))
    reach = int(source.depth_offsets(channels.depth)[-1]) + 1

    def multiply(tile: Index, index: Index) -> None:
        panel, slots = first + index, [tile * height + row for row in range(height)]
        shift = channels.source(panel) - origin
        views = [source_ref.at[pl.ds(table_ref[0, slot] + shift, reach)] for slot in slots]

        # The processor cannot guess at rows that are read or written side by side.
        later = pl.ds(table_ref[1, slots[0]] + height, height)
        prefetch(target.ref, (later, channels.column(panel)))
        if not (streams or source.copies) and source.span >= LINE_FLOATS:
            share = cdiv(cdiv(height * source.window_pitches[2], LINE_FLOATS), block.size)
            ahead = table_ref[0, slots[0]] + _PREFETCH_TILES * height * source.window_pitches[2]

            @loop(share, unroll=4)
            def _(line: Index) -> None:
                prefetch(x_ref, ahead + (index * share + line) * LINE_FLOATS)

        def column(k: Index) -> list[Array]:
            offset = offsets_ref[k]
            return [view[offset] for view in views]

        def row(k: Index) -> Array:
            if streams:  # Between them, a panel's tiles fetch the next panel.
                prefetch(packed_ref, (panel + 1, 0, (tile * depth + k) * pace))
            return packed_ref[panel, k]

        zeros = jnp.zeros((height, channels.width))
        total = long_product(depth, column, row, zeros, channels.format)
        target.write([(table_ref[1, slot],) for slot in slots], channels.part(panel), total)

    tiles = divide(pixels + (height - 1), height)
    if streams:
        loop(panels)(lambda index: loop(tiles)(lambda tile: multiply(tile, index)))
    else:
        loop(tiles)(lambda tile: loop(panels)(partial(multiply, tile)))
