"""The kernel's gradient, directly: a tile of taps by a panel of channels, summed over pixels.

In a narrow format, a word holds the same pixel of two images, one from each half of the batch.
"""

import math
from functools import partial

import jax
import jax.numpy as jnp
from jax import Array
from jax.experimental import pallas as pl

from fnn_kernels.blocks import register_tile
from fnn_kernels.blocks.loops import Cover, Index, Ref, cdiv, floats, loop, share, steps_for
from fnn_kernels.blocks.precision import wide
from fnn_kernels.compiler import cpu_call, current_cpu
from fnn_kernels.reductions.sums import column_sums, count_parts
from fnn_kernels.spatial.boxes import zero_unless
from fnn_kernels.spatial.convolution.channels import Channels
from fnn_kernels.spatial.convolution.source import Source
from fnn_kernels.spatial.geometry import Windows

_BOX_PIXELS = 256  # A panel of dy over a box stays in the first-level cache.
_LEAST_PIXELS = 128
_PAGE_FLOATS = 1024  # Pixels this far apart all fall in one set of the first-level cache.
_PART_PIXELS = 512  # Enough work to pay for writing a partial sum and reading it back.
_TILES_WORTH_PACKING = 6


def kernel_gradient(x: Array, dy: Array, windows: Windows, channels: Channels) -> Array:
    cpu, depth = current_cpu(), windows.taps * channels.depth
    dy = dy.reshape(-1, channels.written)
    budget = cpu.cache_floats / 2

    # Boxes and parts set the order of the sum, so they depend on the shape alone.
    fitting = budget / (channels.read * windows.rows.stride * windows.columns.stride)
    box_pixels = max(min(fitting, _BOX_PIXELS), _LEAST_PIXELS)
    source = Source.of(x, windows, box_pixels, channels.read, channels.format, 0)
    parts = count_parts(min(len(dy) // _PART_PIXELS, source.boxes.total), depth * channels.written)

    rows = Cover(depth, register_tile.tile_rows(channels.width, depth))
    cuts = cdiv(steps_for(len(dy) * depth * channels.written / cpu.lanes) // 4 or 1, parts)
    most = max(budget / depth, budget**0.5)
    block = Cover.of(channels.panels, min(most / channels.width, channels.panels / cuts))
    # Each block of tiles packs dy anew, so its sums may take the whole cache.
    fitting = cpu.cache_floats / (block.size * channels.width * rows.size)
    tiles = Cover.of(rows.blocks, min(fitting, rows.blocks / cdiv(cuts, block.blocks)))
    copies = source.copies or source.window_pitches[2] % _PAGE_FLOATS == 0
    source = source._replace(span=channels.span(block.size), copies=copies)

    sums = cpu_call(
        partial(
            _gradient_kernel, source=source, channels=channels, block=block, rows=rows, tiles=tiles
        ),
        floats(parts, depth, channels.written),
        grid=(parts, block.blocks, tiles.blocks),
        scratch_shapes=[
            *source.scratch_shapes(),
            jax.ShapeDtypeStruct((source.boxes.pixels, channels.width), channels.format.word),
            (block.size, tiles.size, rows.size, channels.width),
        ],
    )(x.reshape(-1), dy, source.depth_offsets(channels.depth))
    return column_sums(sums).reshape(*windows.window, channels.depth, channels.written)


def _gradient_kernel(
    x_ref: Ref,
    dy_ref: Ref,
    offsets_ref: Ref,
    sums_ref: Ref,
    patch_ref: Ref,
    table_ref: Ref,
    panel_ref: Ref,
    totals_ref: Ref,
    *,
    source: Source,
    channels: Channels,
    block: Cover,
    rows: Cover,
    tiles: Cover,
) -> None:
    part, panel_block, tile_block = (pl.program_id(axis) for axis in range(3))
    first_panel, panel_count = panel_block * block.size, block.fresh(panel_block)
    first_tile, tile_count = tile_block * tiles.size, tiles.fresh(tile_block)
    first_box, box_count = share(source.boxes.total, sums_ref.shape[0], part)
    channel = channels.span_start(first_panel, block.size)
    packs = tiles.size >= _TILES_WORTH_PACKING or channels.format.group > 1
    image = math.prod(source.windows.output_size)
    half, is_odd = divmod(dy_ref.shape[0] // image, 2)
    zeros = jnp.zeros((rows.size, channels.width))

    @loop(panel_count)
    def _(panel: Index) -> None:
        @loop(tile_count)
        def _(tile: Index) -> None:
            totals_ref[panel, tile] = zeros

    @loop(box_count)
    def _(box: Index) -> None:
        source_ref, origin, pixels = source.open(
            x_ref, patch_ref, table_ref, first_box + box, channel
        )
        reach = source.last_window + 1

        @loop(panel_count)
        def _(panel: Index) -> None:
            columns = channels.part(first_panel + panel)
            shift = channels.source(first_panel + panel) - origin

            def dy_row(pixel: Index) -> Array:
                at = table_ref[1, pixel]
                values = [dy_ref[at, columns]]
                if channels.format.group > 1:  # An odd batch's middle image must count only once.
                    once = zero_unless(at >= image if is_odd else None, channels.width)
                    values.append(once(wide(dy_ref[at + half * image, columns])))
                return channels.format.pack(values)

            @loop(pixels if packs else 0)
            def _(pixel: Index) -> None:
                panel_ref[pixel] = dy_row(pixel)

            @loop(tile_count)
            def _(tile: Index) -> None:
                top = rows.start(first_tile + tile)
                starts = [offsets_ref[top + row] + shift for row in range(rows.size)]
                views = [source_ref.at[pl.ds(start, reach)] for start in starts]

                def column(pixel: Index) -> list[Array]:
                    offset = table_ref[0, pixel]
                    return [view[offset] for view in views]

                row = (lambda pixel: panel_ref[pixel]) if packs else dy_row
                totals_ref[panel, tile] += register_tile.product(
                    pixels, column, row, zeros, channels.format
                )

    @loop(tile_count)
    def _(tile: Index) -> None:
        @loop(panel_count)
        def _(panel: Index) -> None:
            place = part, rows.part(first_tile + tile), channels.part(first_panel + panel)
            sums_ref[place] = totals_ref[panel, tile]
