"""Resizing signals, images and volumes."""

from collections.abc import Sequence
from functools import partial

from fnn_kernels.dispatch import Implementation
from fnn_kernels.spatial import resizing
from fnn_kernels.spatial.resizing import Method, Scaling
from jax import Array
from jax.typing import ArrayLike

from functional_nn.ops.core._checks import as_floating, check_choice
from functional_nn.ops.core._compiled import compiled
from functional_nn.ops.core._differentiable import differentiable
from functional_nn.ops.spatial._windows import check_spatial, per_axis


@partial(compiled, static=("size",))
def resize(
    x: ArrayLike,
    size: int | Sequence[int],
    *,
    method: Method = "linear",
    antialias: bool = False,
    align_corners: bool = False,
    implementation: Implementation = None,
) -> Array:
    """Resamples the spatial axes to a new size.

    Along an axis that goes from ``n`` positions to ``m``, output ``i`` lies at ``(i + 0.5) * n / m
    - 0.5`` among the inputs. ``"linear"`` blends the two inputs around that point, and repeats the
    edges: it is ``jax.image.resize`` with ``antialias=False``, and PyTorch's ``interpolate`` with
    its defaults. ``"nearest"`` takes the closest input, as ``jax.image.resize`` and PyTorch's
    ``"nearest-exact"`` do. The gradient hands each output's ``dy`` back with the same weights.

    Args:
        x: ``[batch, *spatial, channels]``, with one to three spatial axes.
        size: The new size of each spatial axis.
        method: ``"linear"`` or ``"nearest"``.
        antialias: When ``"linear"`` shrinks an axis, widens the blend so that every input counts.
            This is the default of ``jax.image.resize``.
        align_corners: With ``"linear"``, puts the first and last outputs on the first and last
            inputs, as PyTorch's option of this name does.
        implementation: ``"xla"`` or ``"pallas"`` forces one, and raises if it cannot run.

    Returns:
        ``[batch, *size, channels]``.

    Example:
        >>> resize(jnp.array([0.0, 4.0]).reshape(1, 2, 1), (4,)).ravel().tolist()
        [0.0, 1.0, 3.0, 4.0]
    """
    x = as_floating("resize", x)
    check_spatial("resize", x)
    check_choice("resize", method, ("linear", "nearest"), "method")
    if align_corners and (antialias or method != "linear"):
        raise ValueError(
            f"resize: align_corners needs method='linear' and antialias=False, but has "
            f"method={method!r} and antialias={antialias}."
        )
    sizes = per_axis("resize", "size", size, x.ndim - 2)
    *outer, last = (
        Scaling(old, new, method, antialias, align_corners)
        for old, new in zip(x.shape[1:-1], sizes, strict=True)
    )
    batch, channels = x.shape[0], x.shape[-1]
    if len(outer) == 2:  # A volume: the depth first, and then each of its planes as an image.
        plane = outer[1].size * last.size
        x = x.reshape(batch, outer[0].size, plane, channels)
        x = _resize((outer[0], Scaling(plane, plane)), implementation, x)
    rows = outer[-1] if outer else Scaling()
    images = x.reshape(batch * (sizes[0] if len(outer) == 2 else 1), rows.size, last.size, channels)
    return _resize((rows, last), implementation, images).reshape(batch, *sizes, channels)


@partial(differentiable, static=(0, 1))
def _resize(axes: tuple[Scaling, Scaling], implementation: Implementation, x: Array) -> Array:
    return resizing.resize(x, axes=axes, implementation=implementation)


def _resize_fwd(
    axes: tuple[Scaling, Scaling], implementation: Implementation, x: Array
) -> tuple[Array, None]:
    return _resize(axes, implementation, x), None


def _resize_bwd(
    axes: tuple[Scaling, Scaling], implementation: Implementation, _: None, dy: Array
) -> tuple[Array]:
    return (_resize((axes[0].reversed(), axes[1].reversed()), implementation, dy),)


_resize.defvjp(_resize_fwd, _resize_bwd)
