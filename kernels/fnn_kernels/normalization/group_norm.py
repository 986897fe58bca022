"""Group normalisation of ``[examples, pixels, channels]`` arrays, two passes in each direction.

Where examples fit in the cache, both passes run in one kernel, an example at a time. Otherwise
each is a kernel of its own, which all the cores share.

Arrays:
    origin, offset, gain: ``[examples, groups]``. A group's mean is ``origin + offset``, kept apart
        so that a mean far from 0 loses no digits. ``gain`` is the inverse of its deviation.
"""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from fnn_kernels.blocks.formulas import Formula, rows_together, summing
from fnn_kernels.blocks.precision import wide
from fnn_kernels.compiler import fuse
from fnn_kernels.dispatch import Operation
from fnn_kernels.normalization import batch_norm as formulas
from fnn_kernels.normalization.layer_norm import is_worthwhile

_SAMPLED_PIXELS = 4  # Their mean is the origin. One pass is accurate if it measures from near.
_CACHED_ELEMENTS = 128 * 1024
_ENOUGH_EXAMPLES = 4


class _Layout(NamedTuple):
    """How the columns of a row fall into groups. A row may hold several pixels, end to end."""

    groups: int
    channels: int
    in_kernels: bool = False  # Whether each pass is a kernel.
    pixels: int = 1

    def run(self, formula: Formula, batch_out: Any, *arrays: Array | None, **options: Any) -> Any:
        definition = partial(summing, formula, batch_out, leading=1)
        return (fuse(definition) if self.in_kernels else definition)(*arrays, **options)

    def split(self, columns: Array) -> Array:
        """``[examples, columns]`` as ``[examples, groups, their channels]``, summed over pixels."""
        shape = columns.shape[0], self.pixels, self.groups, self.channels // self.groups
        return columns.reshape(shape).sum(1)

    def columns(self, values: Array) -> Array:
        """The inverse, to broadcast against rows. The last axis may have size 1."""
        examples, width = values.shape[0], self.pixels * self.channels
        shape = examples, self.pixels, self.groups, self.channels // self.groups
        return jnp.broadcast_to(values[:, None], shape).reshape(examples, 1, width)

    def line(self, scale: Array, bias: Array, *statistics: Array) -> list[Array]:
        """The formulas' coefficients for each column."""
        origin, offset, gain = (each[..., None] for each in statistics)
        gain = gain * scale.reshape(1, self.groups, -1)
        return list(
            map(self.columns, (origin, gain, bias.reshape(1, self.groups, -1) - offset * gain))
        )

    def group_size(self, x: Array) -> Array:
        """The elements in a group."""
        return jnp.maximum(jnp.asarray(x.shape[1] * x.shape[2] // self.groups, wide(x).dtype), 1)


def _group_norm(
    layout: _Layout,
    x: Array,
    scale: Array,
    bias: Array,
    residual: Array | None,
    *,
    eps: float,
    activation: str | None,
) -> tuple[Array, ...]:
    rows = x.shape[1]
    step = max(rows // _SAMPLED_PIXELS, 1) if isinstance(rows, int) else 1
    sample = lax.slice_in_dim(x, step // 2, None, step, axis=1)
    origin = lax.stop_gradient(layout.split(wide(sample).sum(1)).sum(2) / layout.group_size(sample))
    sums = layout.run(formulas.norm_moments, (None, None), x, layout.columns(origin[..., None]))
    offset, square = (layout.split(total).sum(2) / layout.group_size(x) for total in sums)
    variance = square - offset * offset
    statistics = origin, offset, lax.rsqrt(jnp.where(variance < 0, 0, variance) + eps)
    line = layout.line(scale, bias, *statistics)
    y = layout.run(formulas.norm_output, (0,), x, residual, *line, activation=activation)
    return y, *statistics


def _group_norm_gradients(
    layout: _Layout,
    dy: Array,
    x: Array,
    kept: Array | None,
    scale: Array,
    bias: Array,
    *statistics: Array,
    activation: str | None,
) -> tuple[Array, ...]:
    line, (_, offset, gain) = layout.line(scale, bias, *statistics), statistics
    batch_out = (None, None) if kept is None else (0, None, None)
    *gated, dbias, moment = layout.run(
        formulas.norm_cotangent_moments, batch_out, dy, x, kept, *line, activation=activation
    )
    dbias = layout.split(dbias)
    dscale = (layout.split(moment) - offset[..., None] * dbias) * gain[..., None]
    weights = scale.reshape(1, layout.groups, -1)
    mean, along = (
        (each * weights).sum(2) * gain / layout.group_size(x) for each in (dbias, dscale)
    )
    slope = -along * gain
    pull = (layout.columns(each[..., None]) for each in (slope, -mean - offset * slope))
    g, activation = (gated[0], None) if gated else (dy, activation)
    dx = layout.run(formulas.norm_input_gradient, (0,), g, x, *pull, *line, activation=activation)
    return dx, *gated, dscale, dbias


def _definition(passes: Callable[..., Any], *arrays: Any, groups: int, **options: Any) -> Any:
    return passes(_Layout(groups, arrays[0].shape[2]), *arrays, **options)


def _by_kernels(
    passes: Callable[..., Any], full: int, *arrays: Any, groups: int, **options: Any
) -> Any:
    """The first so many results are ``full``: shaped like the first array."""
    examples, pixels, channels = shape = arrays[0].shape
    fits = pixels * channels <= _CACHED_ELEMENTS
    is_whole = fits and (examples >= _ENOUGH_EXAMPLES or arrays[0].size <= _CACHED_ELEMENTS // 2)
    layout = _Layout(groups, channels, not is_whole, rows_together(pixels, channels))
    rows = (examples, pixels // layout.pixels, layout.pixels * channels)
    operands = (x.reshape(rows) if x is not None and x.ndim == 3 else x for x in arrays)
    function = partial(passes, layout)
    results = (fuse(function) if is_whole else function)(*operands, **options)
    return *(y.reshape(shape) for y in results[:full]), *results[full:]


def _operation(passes: Callable[..., Any], batch_in: Any, full: int, others: int) -> Operation:
    definition, kernel = partial(_definition, passes), partial(_by_kernels, passes, full)
    batch_out = (0,) * (full + others)
    return Operation(
        "group_norm", definition, kernel, batch_in, batch_out, is_worthwhile, takes_narrow=True
    )


# x, scale, bias, residual -> y, origin, offset, gain.
output = _operation(_group_norm, (0, None, None, 0), 1, 3)
# dy, x, what was `worth_keeping`, scale, bias, origin, offset, gain -> dx, then the residual's
# gradient if anything was kept, then each example's part of the scale's and the bias's.
gradients, gated_gradients = (
    _operation(_group_norm_gradients, (0, 0, 0, None, None, 0, 0, 0), full, 2) for full in (1, 2)
)
