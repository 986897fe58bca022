"""The highway connection."""

import jax
from jax import Array

from functional_nn.ops._elementwise import elementwise


def _highway_bwd(g: Array, a: Array, b: Array, gate: Array) -> tuple[Array, Array, Array]:
    opened, shut = jax.nn.sigmoid(gate), jax.nn.sigmoid(-gate)
    return g * opened, g * shut, g * opened * shut * (a - b)


@elementwise(_highway_bwd)
def highway(a: Array, b: Array, gate: Array) -> Array:
    """Blend two arrays by a logit: ``t * a + (1 - t) * b``, where ``t = sigmoid(gate)``.

    The gradients are ``t``, ``1 - t`` and ``t * (1 - t) * (a - b)``.
    """
    # sigmoid(-gate) keeps the digits that 1 - sigmoid(gate) loses.
    return jax.nn.sigmoid(gate) * a + jax.nn.sigmoid(-gate) * b
