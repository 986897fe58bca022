"""What every convolution kernel does to its sums: the bias, the residual and the activation."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array
from jax.experimental.pallas.triton import store

from fnn_kernels.blocks.loops import Ref
from fnn_kernels.blocks.precision import wide
from fnn_kernels.compiler.hints import beside_strides
from fnn_kernels.pointwise.activations import ACTIVATIONS


class Ending(NamedTuple):
    """The result is ``activation(sums + bias + residual)``, in the dtype of the input.

    Attributes:
        keeps: Whether the activation's argument is a second result, for the backward pass.
    """

    bias: Array | None = None
    residual: Array | None = None
    activation: str | None = None
    keeps: bool = False

    @property
    def options(self) -> "Ending":
        """The static part, which a kernel takes."""
        return self._replace(bias=None, residual=None)

    def arrays(self, *shape: int) -> tuple[Array | None, Array | None]:
        """The last inputs of a kernel whose results have this shape."""
        return self.bias, None if self.residual is None else self.residual.reshape(shape)

    def types(self, dtype: Any, *shape: int) -> list[jax.ShapeDtypeStruct]:
        return [jax.ShapeDtypeStruct(shape, dtype)] * (1 + self.keeps)

    def bind(self, refs: Sequence[Ref]) -> tuple["Target", Sequence[Ref]]:
        """Splits a kernel's refs, from ``arrays`` on, into its target and its scratch."""
        end = 3 + self.keeps
        return Target(self.activation, refs[0], refs[1], refs[2:end]), refs[end:]

    def apply(self, sums: Array) -> list[Array]:
        """The same in plain JAX."""
        bias = None if self.bias is None else jnp.expand_dims(self.bias, range(sums.ndim - 1))
        results = finished(self.activation, self.keeps, wide(sums), bias, self.residual)
        return [each.astype(sums.dtype) for each in results]


def finished(
    activation: str | None, keeps: bool, total: Array, *added: Array | None
) -> list[Array]:
    total = sum((wide(each) for each in added if each is not None), total)
    return [ACTIVATIONS[activation].value(total), *[total] * keeps]


class Target(NamedTuple):
    """Where a kernel's sums go."""

    activation: str | None
    bias_ref: Ref
    residual_ref: Ref
    result_refs: Sequence[Ref]

    @property
    def ref(self) -> Ref:
        return self.result_refs[0]

    def write(
        self, pixels: Sequence[Sequence[Any]], channels: Any, sums: Array, mask: Array | None = None
    ) -> None:
        """Finishes and stores ``sums[i]`` at ``(*pixels[i], channels)``, in order.

        A ``mask`` picks some of the channels.
        """
        bias = None if self.bias_ref is None else self.bias_ref[channels]
        residual = None
        if self.residual_ref is not None:
            residual = jnp.stack([self.residual_ref[*at, channels] for at in pixels])
        results = finished(self.activation, len(self.result_refs) > 1, sums, bias, residual)
        for ref, values in zip(self.result_refs, results, strict=True):
            for pixel, value in zip(pixels, jnp.unstack(values.astype(ref.dtype)), strict=True):
                if mask is None:
                    ref[*pixel, channels] = value
                else:
                    store(ref.at[beside_strides((*pixel, channels))], value, mask=mask)
