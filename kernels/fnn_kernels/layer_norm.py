"""Layer normalisation of ``[rows, features]`` arrays. The gradient measures each row again."""

from functools import partial

import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl

from fnn_kernels.compiler import cpu_call
from fnn_kernels.dispatch import Operation
from fnn_kernels.loops import Index, Ref, floats
from fnn_kernels.precision import wide
from fnn_kernels.rows import RowBlocks, along, clear, is_large, sums_along
from fnn_kernels.sums import column_sums


def centre(x: Array) -> Array:
    """``x`` less the mean of its last axis."""
    # Differences between nearby values are exact, whereas their mean would be rounded.
    offsets = wide(x) - lax.stop_gradient(x[..., :1])
    return offsets - offsets.mean(-1, keepdims=True)


def project_out(z: Array, dz: Array) -> Array:
    """The part of a standardised row's cotangent that changes neither its mean nor its variance."""
    return dz - dz.mean(-1, keepdims=True) - z * (dz * z).mean(-1, keepdims=True)


def _standardize(x: Array, eps: float) -> tuple[Array, Array]:
    centred = centre(x)
    gain = lax.rsqrt(jnp.square(centred).mean(-1, keepdims=True) + eps)
    return centred * gain, gain


def _standardize_row(x_ref: Ref, row: Index, eps: float, z_ref: Ref) -> Array:
    """Leaves the centred row in ``z_ref``, and returns what standardises it."""
    width, first = x_ref.shape[1], x_ref[row, 0]
    mean = sums_along(width, 1, lambda part: [x_ref[row, part] - first])[0] / width

    def squares(part: pl.Slice) -> list[Array]:
        z_ref[part] = centred = x_ref[row, part] - first - mean
        return [centred * centred]

    return lax.rsqrt(sums_along(width, 1, squares)[0] / width + eps)


def _output(x: Array, scale: Array, bias: Array, *, eps: float) -> Array:
    return (_standardize(x, eps)[0] * scale + bias).astype(x.dtype)


def _layer_norm_kernel(
    blocks: RowBlocks, eps: float, x_ref: Ref, scale_ref: Ref, bias_ref: Ref, y_ref: Ref, z_ref: Ref
) -> None:
    @blocks.each_row
    def _(row: Index) -> None:
        gain = _standardize_row(x_ref, row, eps, z_ref)

        @along(x_ref.shape[1])
        def _(part: pl.Slice) -> None:
            y_ref[row, part] = z_ref[part] * gain * scale_ref[part] + bias_ref[part]


def _output_by_kernel(x: Array, scale: Array, bias: Array, *, eps: float) -> Array:
    blocks = RowBlocks.of(*x.shape)
    return cpu_call(
        partial(_layer_norm_kernel, blocks, eps),
        floats(*x.shape),
        grid=blocks.count,
        scratch_shapes=[x.shape[1:]],
    )(x, scale, bias)


def _gradients(x: Array, dy: Array, scale: Array, *, eps: float) -> tuple[Array, Array, Array]:
    (z, gain), dy = _standardize(x, eps), wide(dy)
    return (project_out(z, dy * scale) * gain).astype(x.dtype), (dy * z).sum(0), dy.sum(0)


def _layer_norm_gradients_kernel(
    blocks: RowBlocks,
    eps: float,
    x_ref: Ref,
    dy_ref: Ref,
    scale_ref: Ref,
    dx_ref: Ref,
    dscale_ref: Ref,
    dbias_ref: Ref,
    z_ref: Ref,
) -> None:
    block, width = pl.program_id(0), x_ref.shape[1]
    clear(dscale_ref.at[block])
    clear(dbias_ref.at[block])

    @blocks.each_row
    def _(row: Index) -> None:
        gain = _standardize_row(x_ref, row, eps, z_ref)

        def terms(part: pl.Slice) -> list[Array]:
            z, dy = z_ref[part] * gain, dy_ref[row, part]
            dscale_ref[block, part] += dy * z
            dbias_ref[block, part] += dy
            return [dy * scale_ref[part], dy * scale_ref[part] * z]

        offset, slope = (total / width for total in sums_along(width, 2, terms))

        @along(width)
        def _(part: pl.Slice) -> None:
            dz = dy_ref[row, part] * scale_ref[part]
            dx_ref[row, part] = (dz - offset - z_ref[part] * (gain * slope)) * gain


def _gradients_by_kernel(
    x: Array, dy: Array, scale: Array, *, eps: float
) -> tuple[Array, Array, Array]:
    blocks = RowBlocks.of(*x.shape)
    dx, dscale, dbias = cpu_call(
        partial(_layer_norm_gradients_kernel, blocks, eps),
        [floats(*x.shape), *[floats(blocks.count, x.shape[1])] * 2],
        grid=blocks.count,
        scratch_shapes=[x.shape[1:]],
    )(x, dy, scale)
    return dx, column_sums(dscale), column_sums(dbias)


output = Operation("layer_norm", _output, _output_by_kernel, (0, None, None), (0,), is_large)
gradients = Operation(
    "layer_norm's gradients",
    _gradients,
    _gradients_by_kernel,
    (0, 0, None),
    (0, None, None),
    is_large,
)
