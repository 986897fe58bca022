"""A dense layer's products, with everything elementwise around them done inside.

Arrays are ``[rows, features]``. A ``mask`` is dropout's three operands, or ``None``.
"""

from collections.abc import Sequence
from functools import partial
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array
from jax.typing import DTypeLike

from fnn_kernels.blocks.precision import Precision
from fnn_kernels.dispatch import BatchAxes, Implementation
from fnn_kernels.linear.gemm.operands import NOTHING, Elementwise
from fnn_kernels.linear.product import rows_times_matrix, summed_over_rows
from fnn_kernels.pointwise.activations import ACTIVATIONS
from fnn_kernels.pointwise.dropout import dropout, masked

Mask = tuple[Array, Array, Array] | None


def batch_axes(products: int) -> BatchAxes:
    """Those of a function of ``x``, a kernel and a bias for each product, a residual and a mask."""
    return BatchAxes((0, *[None, None] * products, 0, *dropout.batch_in[1:]), (0,))


class Layer(NamedTuple):
    """How to multiply, and what follows."""

    transposed: bool = False
    activation: str | None = None
    precision: Precision = "default"
    implementation: Implementation = None

    def output(
        self,
        x: Array,
        kernel: Array,
        bias: Array | None,
        factor: Array | None = None,
        residual: Array | None = None,
        mask: Mask = None,
        *,
        keeps: bool = False,
        dtype: DTypeLike,
    ) -> list[Array]:
        """``y = residual + dropout(activation(x @ kernel + bias) * factor)``, in a list.

        With ``keeps``, there follows what `cotangent` needs: ``y``'s slope in the product, and then
        in any ``factor``. An activation whose value settles its slope keeps that value instead.
        """
        is_last = factor is None and residual is None and mask is None
        is_free = is_last and ACTIVATIONS[self.activation].from_output
        extra = 0 if not keeps or is_free else 2 if factor is not None else bool(self.activation)
        operands = bias, factor, residual, *_spread(mask, kernel.shape[1 - self.transposed])
        finish = Elementwise(partial(_finish, self.activation, extra), operands)
        results = self._multiply(x, kernel, finish, self.transposed, [dtype] * (1 + extra))
        return results * 2 if keeps and is_free and self.activation else results

    def cotangent(self, dy: Array, kept: Array | None = None, mask: Mask = None) -> Elementwise:
        """The product's cotangent, which the two methods below compute as they read it."""
        if kept is None and mask is None:
            return Elementwise.of(dy)
        operands = dy, kept, *_spread(mask, dy.shape[1])
        return Elementwise(partial(_cotangent, self.activation), operands)

    def input_gradient(
        self, g: Elementwise, kernel: Array, plus: Array | None = None, *, dtype: DTypeLike
    ) -> Array:
        finish = NOTHING if plus is None else Elementwise(_add, (plus,))
        return self._multiply(g, kernel, finish, not self.transposed, [dtype])[0]

    def cotangents_before(
        self, g: Elementwise, kernel: Array, activation: str | None, *kept: Array
    ) -> list[Array]:
        """The input's gradient, carried on through what the layer before ``kept``."""
        function = _through_gate if len(kept) == 2 else partial(_cotangent, activation)
        finish, dtypes = Elementwise(function, kept), [x.dtype for x in kept]
        return self._multiply(g, kernel, finish, not self.transposed, dtypes)

    def weight_gradients(
        self, x: Array, g: Array | Elementwise, with_bias: bool, *, dtype: DTypeLike
    ) -> tuple[Array, Array | None]:
        """The gradients of the kernel and, if it is wanted, of the bias."""
        multiply = partial(
            summed_over_rows,
            precision=self.precision,
            dtype=dtype,
            implementation=self.implementation,
        )
        if self.transposed:
            dbias = Elementwise.of(g)().sum(0) if with_bias else None
            return multiply(g, x)[0], dbias
        dkernel, *sums = multiply(x, g, sum_right=with_bias)
        return dkernel, sums[0] if with_bias else None

    def _multiply(
        self,
        rows: Array | Elementwise,
        kernel: Array,
        finish: Elementwise,
        transposed: bool,
        dtypes: Sequence[DTypeLike],
    ) -> list[Array]:
        return rows_times_matrix(
            rows,
            kernel,
            finish,
            transposed=transposed,
            precision=self.precision,
            dtypes=dtypes,
            implementation=self.implementation,
        )


def _spread(mask: Mask, columns: int) -> tuple[Array, ...]:
    """A mask as operands that broadcast to a matrix."""
    if mask is None:
        return ()
    starts, words, scale = mask
    return starts[:, None], jnp.arange(columns, dtype=jnp.uint32), *jnp.split(words, 3), scale


def _dropped(x: Array, *mask: Array) -> Array:
    if not mask:
        return x
    starts, columns, *words, scale = mask
    return masked(x, starts + columns, words, [scale])


def _add(total: Array, other: Array | None) -> Array:
    return total if other is None else total + other


def _finish(
    name: str | None,
    kept: int,
    total: Array,
    bias: Array | None,
    factor: Array | None,
    residual: Array | None,
    *mask: Array,
) -> list[Array]:
    activation, z = ACTIVATIONS[name], _add(total, bias)
    y, slope = activation.value_and_slope(z) if kept else (activation.value(z), z)
    if factor is None:
        extras = [y if activation.from_output else slope]
    else:
        y, extras = y * factor, [slope * factor, y]
    return [_add(_dropped(y, *mask), residual), *extras[:kept]]


def _cotangent(name: str | None, dy: Array, kept: Array | None, *mask: Array) -> Array:
    activation, dy = ACTIVATIONS[name], _dropped(dy, *mask)
    if kept is None:
        return dy
    return activation.backward(kept, dy) if activation.from_output else dy * kept


def _through_gate(dy: Array, *slopes: Array) -> list[Array]:
    return [dy * slope for slope in slopes]
