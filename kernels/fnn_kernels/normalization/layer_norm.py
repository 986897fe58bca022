"""Layer normalisation of ``[rows, features]`` arrays. The gradient measures each row again."""

from collections.abc import Callable
from functools import partial

import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl

from fnn_kernels.blocks.loops import Index, Ref, floats
from fnn_kernels.blocks.precision import wide
from fnn_kernels.blocks.rows import Part, RowBlocks, along, clear, is_large, sums_along
from fnn_kernels.compiler import cpu_call
from fnn_kernels.dispatch import Operation
from fnn_kernels.reductions.sums import column_sums

DEFAULT_EPS = 1e-5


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


def centre_row(x_ref: Ref) -> Callable[[Part], Array]:
    """``centre`` inside a kernel: a function that gives any slice of the centred row."""
    width, first = x_ref.shape[0], x_ref[0]
    mean = sums_along(width, 1, lambda part: [x_ref[part] - first])[0] / width
    return lambda part: x_ref[part] - first - mean


def _measure_row(x_ref: Ref, eps: float, z_ref: Ref) -> Array:
    """Leaves the centred row in ``z_ref``, and returns what standardises it."""
    width, centred = x_ref.shape[0], centre_row(x_ref)

    def squares(part: Part) -> list[Array]:
        z_ref[part] = offset = centred(part)
        return [offset * offset]

    return lax.rsqrt(sums_along(width, 1, squares)[0] / width + eps)


def normalize_row(
    eps: float, x_ref: Ref, scale_ref: Ref, bias_ref: Ref, y_ref: Ref, z_ref: Ref
) -> None:
    """One row, inside a kernel. ``y_ref`` may be ``x_ref``, and ``z_ref`` is scratch."""
    gain = _measure_row(x_ref, eps, z_ref)

    @along(x_ref.shape[0])
    def _(part: Part) -> None:
        y = z_ref[part] * gain * scale_ref[part]
        y_ref[part] = y if bias_ref is None else y + bias_ref[part]


def row_gradient(
    eps: float, x_ref: Ref, dy_ref: Ref, scale_ref: Ref, dx_ref: Ref, z_ref: Ref, *sum_refs: Ref
) -> None:
    """The gradient of ``normalize_row``, which adds the scale's and bias's to any ``sum_refs``."""
    width, gain = x_ref.shape[0], _measure_row(x_ref, eps, z_ref)

    def terms(part: Part) -> list[Array]:
        z, dy = z_ref[part] * gain, dy_ref[part]
        for ref, term in zip(sum_refs, (dy * z, dy), strict=False):
            ref[part] += term
        return [dy * scale_ref[part], dy * scale_ref[part] * z]

    offset, slope = (total / width for total in sums_along(width, 2, terms))

    @along(width)
    def _(part: Part) -> None:
        dx_ref[part] = (
            dy_ref[part] * scale_ref[part] - offset - z_ref[part] * (gain * slope)
        ) * gain


def _output(x: Array, scale: Array, bias: Array, *, eps: float) -> Array:
    return (_standardize(x, eps)[0] * scale + bias).astype(x.dtype)


def _layer_norm_kernel(
    blocks: RowBlocks, eps: float, x_ref: Ref, scale_ref: Ref, bias_ref: Ref, y_ref: Ref, z_ref: Ref
) -> None:
    @blocks.each_row
    def _(row: Index) -> None:
        normalize_row(eps, x_ref.at[row], scale_ref, bias_ref, y_ref.at[row], z_ref)


def _output_by_kernel(x: Array, scale: Array, bias: Array, *, eps: float) -> Array:
    blocks = RowBlocks.of(*x.shape)
    return cpu_call(
        partial(_layer_norm_kernel, blocks, eps),
        floats(*x.shape),
        grid=blocks.steps,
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
    sum_refs = [ref.at[pl.program_id(0)] for ref in (dscale_ref, dbias_ref)]
    for ref in sum_refs:
        clear(ref)

    @blocks.each_row
    def _(row: Index) -> None:
        row_gradient(
            eps, x_ref.at[row], dy_ref.at[row], scale_ref, dx_ref.at[row], z_ref, *sum_refs
        )


def _gradients_by_kernel(
    x: Array, dy: Array, scale: Array, *, eps: float
) -> tuple[Array, Array, Array]:
    blocks = RowBlocks.of(*x.shape)
    dx, dscale, dbias = cpu_call(
        partial(_layer_norm_gradients_kernel, blocks, eps),
        [floats(*x.shape), *[floats(blocks.steps, x.shape[1])] * 2],
        grid=blocks.steps,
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
