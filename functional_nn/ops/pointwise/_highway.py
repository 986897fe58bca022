"""The highway connection."""

import jax.numpy as jnp
from jax import Array

from functional_nn.ops.core._elementwise import elementwise


def _shares(gate: Array) -> tuple[Array, Array]:
    """``sigmoid(gate)`` and ``sigmoid(-gate)``, without the digits that ``1 - sigmoid`` loses."""
    opens = gate > 0
    ratio = jnp.exp(jnp.where(opens, -gate, gate))
    larger = 1 / (1 + ratio)
    return jnp.where(opens, 1, ratio) * larger, jnp.where(opens, ratio, 1) * larger


def _highway_bwd(g: Array, a: Array, b: Array, gate: Array) -> tuple[Array, Array, Array]:
    opened, shut = _shares(gate)
    return g * opened, g * shut, g * opened * shut * (a - b)


@elementwise(_highway_bwd)
def highway(a: Array, b: Array, gate: Array) -> Array:
    """Blend two arrays by a logit: ``t * a + (1 - t) * b``, where ``t = sigmoid(gate)``.

    The gradients are ``t``, ``1 - t`` and ``t * (1 - t) * (a - b)``.
    """
    opened, shut = _shares(gate)
    return opened * a + shut * b
