"""Makes an ONNX file fail on pixels that were already scaled, which it would misread."""

import jax.numpy as jnp
from jax import Array, lax

from functional_nn.onnx._graph import Tensor
from functional_nn.onnx._translate import Translator

# Pixels from 0 to 1, and those standardised in any usual way, stay below this.
_LARGEST_SCALED = 4


def refuse_scaled_pixels(graph: Translator, x: Tensor) -> None:
    """Judges a batch by its first example, so that the check takes the same time for any."""
    advice = "x must hold pixels from 0 to 255, since the model scales them itself"
    graph.fail_if(graph.apply(_is_scaled, x), advice)


def _is_scaled(x: Array) -> Array:
    """An image that is nearly black is small too, but holds whole numbers."""
    first = lax.slice_in_dim(x, 0, 1).ravel()
    return (first.max() < _LARGEST_SCALED) & ((first - jnp.floor(first)).max() > 0)
