"""lax's convolution and window primitives, computed by our kernels.

Each function takes its primitive's operands and parameters, and returns None if no kernel fits.
"""

from collections.abc import Callable, Sequence
from functools import partial
from math import prod
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from fnn_kernels.blocks.precision import Precision
from fnn_kernels.spatial import convolution, pooling
from fnn_kernels.spatial.convolution.channels import transpose_kernel
from fnn_kernels.spatial.geometry import Axis, Convolution, Windows
from jax import Array, lax
from jax.extend.core import Primitive, primitives

from functional_nn.ops.spatial._convolution_rules import Pass
from functional_nn.ops.spatial._volumes import convolve_volumes
from functional_nn.ops.spatial._windows import as_plane
from functional_nn.rewrite._products import FLOATS

Pairs = Sequence[tuple[int, int]]

_SMALL_WINDOW = 49


def on_kernels(
    primitive: Primitive, *operands: Array, allowed: Precision | None = None, **parameters: Any
) -> Array:
    """The primitive's result, from a kernel if there is one for these operands.

    ``allowed`` is a convolution's precision, or ``None`` for a dot algorithm, which XLA honours.
    """
    is_plain = all(
        x.dtype in FLOATS and all(isinstance(size, int) and size for size in x.shape)
        for x in operands
    )
    if not is_plain:
        return on_lax(primitive, *operands, **parameters)

    def compute(*operands: Array) -> Array:
        result = REPLACEMENTS[primitive](*operands, allowed=allowed, **parameters)
        return on_lax(primitive, *operands, **parameters) if result is None else result

    types = [jax.typeof(x) for x in operands]
    if not any(any(each.sharding.spec) for each in types):
        return compute(*operands)
    # Explicit mesh axes would need a sharding spelt out for every reshape. XLA can choose them.
    result_type, _ = primitive.abstract_eval(*types, **parameters)
    if "out_sharding" in parameters:
        parameters["out_sharding"] = None
    return jax.sharding.auto_axes(compute, out_sharding=result_type.sharding)(*operands)


def on_lax(primitive: Primitive, *operands: Array, **parameters: Any) -> Array:
    """The primitive's result, from XLA."""
    if primitive is not primitives.reduce_window_sum_p:
        return primitive.bind(*operands, **parameters)
    # XLA's own base dilation is wrong for large inputs on a CPU, so the zeros are written out.
    (x,) = operands
    gaps = zip(parameters["padding"], parameters["base_dilation"], strict=True)
    padded = lax.pad(x, jnp.zeros((), x.dtype), [(*pair, step - 1) for pair, step in gaps])
    plain = {"padding": ((0, 0),) * x.ndim, "base_dilation": (1,) * x.ndim}
    return primitive.bind(padded, **parameters | plain)


def _convolution(
    lhs: Array,
    rhs: Array,
    *,
    window_strides: Sequence[int],
    padding: Pairs,
    lhs_dilation: Sequence[int],
    rhs_dilation: Sequence[int],
    dimension_numbers: lax.ConvDimensionNumbers,
    feature_group_count: int,
    batch_group_count: int,
    allowed: Precision | None,
    preferred_element_type: Any,
    **_: Any,
) -> Array | None:
    dtype = jnp.dtype(preferred_element_type or lhs.dtype)
    if lhs.ndim not in (3, 4, 5) or dtype not in (lhs.dtype, jnp.float32) or not allowed:
        return None
    lhs, rhs = lhs.astype(dtype), rhs.astype(dtype)
    (batch, feature, *spatial), (outputs, inputs, *taps), out_spec = dimension_numbers
    x, kernel = lhs.transpose(batch, *spatial, feature), rhs.transpose(*taps, inputs, outputs)
    spread = [(size - 1) * step + 1 for size, step in zip(x.shape[1:], lhs_dilation, strict=False)]
    sizes = zip(spread, kernel.shape, window_strides, padding, rhs_dilation, strict=False)
    axes = [Axis(n, k, stride, *pair, step) for n, k, stride, pair, step in sizes]
    if min(axis.outputs for axis in axes) < 1:
        return None
    conv = _Convolution(axes, feature_group_count, allowed)

    is_gradient = batch_group_count > 1 or _is_kernel_gradient(axes, is_transposed=batch > feature)
    if max(lhs_dilation) > 1 and is_gradient:
        if max(*rhs_dilation, feature_group_count) > 1:
            return None
        y = _as_transposed_kernel_gradient(conv, x, kernel, lhs_dilation, batch_group_count)
    elif max(lhs_dilation) > 1:
        if max(window_strides) > 1:
            return None
        y = _as_input_gradient(conv, x, kernel, lhs_dilation)
    elif is_gradient:
        y = _as_kernel_gradient(conv, x, kernel, batch_group_count)
    elif max(taps) < outputs < inputs and max(window_strides) == conv.groups == 1:
        # This is how lax writes an input's gradient. Taking it as one undoes the kernel's flip.
        y = _as_input_gradient(conv, x, kernel, lhs_dilation)
    else:
        y = conv.convolve(x, kernel)
    return jnp.moveaxis(y.astype(dtype), range(y.ndim), (out_spec[0], *out_spec[2:], out_spec[1]))


class _Convolution(NamedTuple):
    """A convolution with one to three spatial axes, on the kernels for two."""

    axes: Sequence[Axis]
    groups: int
    precision: Precision

    @property
    def _plane(self) -> Convolution:
        return Convolution(as_plane(self.axes), self.groups, self.precision)

    def convolve(self, x: Array, kernel: Array, transposed: bool = False) -> Array:
        if len(self.axes) == 3:
            return convolve_volumes(
                self.axes[0], Pass(self._plane, transposed), x, kernel, None, None
            )
        run = partial(convolution.convolve, conv=self._plane, transposed=transposed)
        return run(x, kernel) if len(self.axes) == 2 else run(x[:, None], kernel[None])[:, 0]

    def kernel_gradient(self, x: Array, dy: Array) -> Array:
        if len(self.axes) == 3:
            shape = *(axis.taps for axis in self.axes), x.shape[4] // self.groups, dy.shape[4]
            return jax.vjp(partial(self.convolve, x), jnp.zeros_like(dy, shape=shape))[1](dy)[0]
        run = partial(convolution.kernel_gradient, conv=self._plane)
        return run(x, dy) if len(self.axes) == 2 else run(x[:, None], dy[:, None])[0]


def _is_kernel_gradient(axes: Sequence[Axis], *, is_transposed: bool) -> bool:
    """Any convolution can be read as a kernel's gradient. This says whether that is the cheap way.

    A kernel's gradient slides all of ``dy`` over the input to get a few taps, and lax writes it
    with the batch and feature axes exchanged.
    """
    positions, taps = prod(axis.outputs for axis in axes), prod(axis.taps for axis in axes)
    is_clear = max(taps, positions) > _SMALL_WINDOW and taps != positions
    return taps > positions if is_clear else is_transposed


def _as_input_gradient(conv: _Convolution, dy: Array, kernel: Array, steps: Sequence[int]) -> Array:
    pairs = zip(conv.axes, steps, strict=True)
    axes = [_uncropped(axis.mirrored()._replace(stride=step)) for axis, step in pairs]
    return conv._replace(axes=axes).convolve(dy, transpose_kernel(kernel, conv.groups), True)


def _as_kernel_gradient(conv: _Convolution, lhs: Array, dy: Array, batch_groups: int) -> Array:
    def forward_axis(axis: Axis) -> Axis:
        swapped = axis._replace(taps=axis.outputs, stride=axis.dilation, dilation=axis.stride)
        return _uncropped(
            swapped._replace(after=swapped.reach(axis.taps) - axis.before - axis.size)
        )

    # Feature groups, which `vmap` makes, are separate problems: they sit side by side as channels.
    x = lhs.swapaxes(0, -1)  # XLA cancels this against the transpose that made `lhs`.
    x = jnp.concatenate(jnp.split(x, conv.groups), -1) if conv.groups > 1 else x
    forward = conv._replace(
        axes=list(map(forward_axis, conv.axes)), groups=conv.groups * batch_groups
    )
    return jnp.moveaxis(forward.kernel_gradient(x, jnp.moveaxis(dy, -2, 0)), -2, 0)


def _as_transposed_kernel_gradient(
    conv: _Convolution, lhs: Array, dy: Array, steps: Sequence[int], batch_groups: int
) -> Array:
    """A transposed convolution is another's input gradient, so its two images change places."""

    def forward_axis(axis: Axis, step: int) -> Axis:
        before = (axis.outputs - 1) * axis.stride - axis.before
        after = axis.size - axis.taps + axis.before
        return _uncropped(Axis(axis.taps, axis.outputs, step, before, after, axis.stride))

    forward = conv._replace(axes=list(map(forward_axis, conv.axes, steps)), groups=batch_groups)
    gradient = forward.kernel_gradient(jnp.moveaxis(dy, -2, 0), lhs.swapaxes(0, -1))
    return jnp.moveaxis(transpose_kernel(gradient, batch_groups), -2, 0)


def _uncropped(axis: Axis) -> Axis:
    """Drops a crop that removes only what no window reaches."""
    whole = axis._replace(after=max(axis.after, 0))
    return whole if whole.outputs == axis.outputs else axis


class _PoolingLayout:
    """Views an array of any rank as ``[batch, rows, columns, channels]``."""

    def __init__(self, axes: Sequence[Axis]) -> None:
        spatial = [i for i, axis in enumerate(axes) if axis != Axis(axis.size)]
        self.axes = [axes[i] for i in spatial]
        self.is_supported = len(spatial) in (1, 2) and all(
            min(axis.before, axis.after) >= 0 and axis.outputs > 0 and axis.always_overlaps
            for axis in self.axes
        )
        others = [i for i in range(len(axes)) if i not in spatial]
        channels = [i for i in others if i > max(spatial, default=0)] or others[-1:]
        batch = [i for i in others if i not in channels]
        self.order = (*batch, *spatial, *channels)
        self.batch, self.channels = (
            tuple(axes[i].size for i in part) for part in (batch, channels)
        )

    @property
    def windows(self) -> Windows:
        return as_plane(self.axes)

    def pack(self, x: Array) -> Array:
        x = x.transpose(self.order)
        plane = (1, *x.shape[len(self.batch) :][: len(self.axes)])[-2:]
        return x.reshape(prod(self.batch), *plane, prod(self.channels))

    def unpack(self, y: Array) -> Array:
        y = y.reshape(*self.batch, *y.shape[3 - len(self.axes) : 3], *self.channels)
        return jnp.moveaxis(y, range(y.ndim), self.order)


def _window_axes(shape: Sequence[int], parameters: dict[str, Any]) -> list[Axis]:
    names = "window_dimensions", "window_strides", "padding"
    sizes = zip(shape, *(parameters[name] for name in names), strict=True)
    return [Axis(size, taps, stride, *pair) for size, taps, stride, pair in sizes]


def _window_max(x: Array, **parameters: Any) -> Array | None:
    layout = _PoolingLayout(_window_axes(x.shape, parameters))
    dilations = {*parameters["base_dilation"], *parameters["window_dilation"]}
    if not layout.is_supported or dilations != {1}:
        return None
    return layout.unpack(pooling.maximum(layout.pack(x), windows=layout.windows))


def _window_sum(x: Array, **parameters: Any) -> Array | None:
    axes, steps = _window_axes(x.shape, parameters), parameters["base_dilation"]
    is_gradient = set(steps) != {1}
    if is_gradient:
        if set(parameters["window_strides"]) != {1}:
            return None
        axes = [
            _uncropped(
                axis._replace(size=(axis.size - 1) * step + 1).mirrored()._replace(stride=step)
            )
            for axis, step in zip(axes, steps, strict=True)
        ]
    layout = _PoolingLayout(axes)
    if not layout.is_supported or set(parameters["window_dilation"]) != {1}:
        return None
    kernel = pooling.total_gradient if is_gradient else pooling.total
    return layout.unpack(kernel(layout.pack(x), windows=layout.windows, divisor=1))


def _window_max_gradient(dy: Array, x: Array, *, allowed: Any, **parameters: Any) -> Array | None:
    layout = _PoolingLayout(_window_axes(x.shape, parameters))
    if not layout.is_supported or parameters["select_prim"] is not primitives.ge_p:
        return None

    def ours(dy: Array, x: Array) -> Array:
        _, routes = pooling.maximum_with_routes(x, layout.windows)
        return pooling.route_back(dy, routes, layout.windows)

    def theirs(dy: Array, x: Array) -> Array:
        axes = Axis(), *layout.windows, Axis()
        return primitives.select_and_scatter_add_p.bind(
            dy,
            x,
            select_prim=primitives.ge_p,
            window_dimensions=tuple(axis.taps for axis in axes),
            window_strides=tuple(axis.stride for axis in axes),
            padding=tuple((axis.before, axis.after) for axis in axes),
        )

    # In lax a NaN loses to whatever follows it, and -inf ties with the padding. Our rule differs.
    dy, x = layout.pack(dy), layout.pack(x)
    return layout.unpack(lax.cond(jnp.isfinite(x.sum()), ours, theirs, dy, x))


REPLACEMENTS: dict[Primitive, Callable[..., Array | None]] = {
    primitives.conv_general_dilated_p: _convolution,
    primitives.reduce_window_max_p: _window_max,
    primitives.reduce_window_sum_p: _window_sum,
    primitives.select_and_scatter_add_p: _window_max_gradient,
}
