"""Layer normalisation of one row, for hand-tiled kernels that have it inside their own loops."""

from jax import Array, lax

from fnn_kernels.blocks.loops import Ref
from fnn_kernels.blocks.rows import Part, along, reduce_along, sum_along


def _measure_row(x_ref: Ref, eps: float, z_ref: Ref) -> Array:
    """Leaves the centred row in ``z_ref``, and returns what standardises it."""
    width, first = x_ref.shape[0], x_ref[0]
    mean = sum_along(width, lambda part: x_ref[part] - first) / width

    def squares(part: Part) -> Array:
        z_ref[part] = offset = x_ref[part] - first - mean
        return offset * offset

    return lax.rsqrt(sum_along(width, squares) / width + eps)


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

    offset, slope = (total / width for total in reduce_along(width, terms, [0.0, 0.0]))

    @along(width)
    def _(part: Part) -> None:
        dx_ref[part] = (
            dy_ref[part] * scale_ref[part] - offset - z_ref[part] * (gain * slope)
        ) * gain
