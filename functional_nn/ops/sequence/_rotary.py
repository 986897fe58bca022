"""Rotary position embeddings."""

from functools import lru_cache, partial
from typing import Any

import jax.numpy as jnp
import numpy as np
from fnn_kernels.blocks.precision import accumulator, wide
from fnn_kernels.dispatch import Implementation
from fnn_kernels.sequence import rotary as kernels
from jax import Array
from jax.typing import ArrayLike

from functional_nn.ops.core._checks import as_floating, as_operand, check_broadcasts_to, check_rank
from functional_nn.ops.core._compiled import compiled
from functional_nn.ops.core._differentiable import differentiable


@compiled
def rotary(
    x: ArrayLike,
    positions: ArrayLike | None = None,
    *,
    base: float = 10000.0,
    interleaved: bool = False,
    implementation: Implementation = None,
) -> Array:
    """Turn pair ``i`` of each head's features by the angle ``position * base ** (-2 * i / depth)``.

    Applied to both queries and keys, it makes their products depend only on how far apart they
    are. The gradient turns ``dy`` back by the same angles.

    Args:
        x: ``[batch, time, heads, depth]``, with an even depth.
        positions: ``[time]`` or ``[batch, time]``, whole or fractional. By default 0, 1, 2, ...
        base: The slowest pair turns once in about ``2 * pi * base`` positions.
        interleaved: Whether pair ``i`` is features ``2 * i`` and ``2 * i + 1``, as in GPT-J. By
            default it is features ``i`` and ``i + depth // 2``, as in Hugging Face's Llama.
        implementation: ``"xla"`` or ``"pallas"``; by default, whichever suits.

    Returns:
        An array with the shape and dtype of ``x``.

    Example:
        >>> y = rotary(jnp.array([[[[1.0, 0.0]]]]), jnp.array([jnp.pi / 2]))
        >>> abs(y).round(3).ravel().tolist()
        [0.0, 1.0]
    """
    x = as_floating("rotary", x)
    check_rank("rotary", x, 4, "x", "[batch, time, heads, depth]")
    half, odd = divmod(x.shape[3], 2)
    if odd:
        raise ValueError(f"rotary: x has shape {x.shape}, but needs an even depth to form pairs.")
    if not base > 0:
        raise ValueError(f"rotary: base={base} must be positive.")
    dtype = np.dtype(accumulator(x.dtype))
    if positions is None and isinstance(x.shape[1], int):
        tables = _counted_tables(x.shape[1], half, base, dtype)
    else:
        places = jnp.arange(x.shape[1]) if positions is None else positions
        places = as_operand("rotary", places, "positions")
        check_broadcasts_to("rotary", places, x.shape[:2], "positions")
        places = jnp.atleast_2d(places).astype(dtype)
        angles = _angles(jnp.broadcast_to(places, (places.shape[0], x.shape[1])), half, base)
        tables = jnp.cos(angles), jnp.sin(angles)
    if not interleaved:
        return _rotary(implementation, x, *tables)
    halves = x.reshape(*x.shape[:3], half, 2).swapaxes(3, 4)
    y = _rotary(implementation, halves.reshape(x.shape), *tables)
    return y.reshape(halves.shape).swapaxes(3, 4).reshape(x.shape)


def _angles(places: Any, half: int, base: float) -> Any:
    """``[batch or 1, time, half]``."""
    speeds = float(base) ** (-np.arange(half) / half)
    return places[..., None] * speeds.astype(places.dtype)[None, None]


@lru_cache(maxsize=8)
def _counted_tables(time: int, half: int, base: float, dtype: np.dtype) -> tuple[Any, Any]:
    """Constants, because XLA would work the sines out again on every call."""
    angles = _angles(np.arange(time, dtype=dtype)[None], half, base)
    return np.cos(angles), np.sin(angles)


@partial(differentiable, static=(0,))
def _rotary(implementation: Implementation, x: Array, cos: Array, sin: Array) -> Array:
    turn = kernels.turn if cos.shape[0] == x.shape[0] else kernels.turn_alike
    return turn(x, cos, sin, implementation=implementation)


def _rotary_fwd(implementation: Implementation, *operands: Array) -> tuple[Array, tuple]:
    return _rotary(implementation, *operands), operands


def _rotary_bwd(implementation: Implementation, operands: tuple, dy: Array) -> tuple:
    x, cos, sin = operands
    (first, second), (dfirst, dsecond) = jnp.split(wide(x), 2, 3), jnp.split(wide(dy), 2, 3)
    repeated = (2,) if cos.shape[0] == x.shape[0] else (0, 2)
    dcos = (dfirst * first + dsecond * second).sum(repeated).reshape(cos.shape)
    dsin = (dsecond * first - dfirst * second).sum(repeated).reshape(sin.shape)
    return _rotary(implementation, dy, cos, -sin), dcos, dsin


_rotary.defvjp(_rotary_fwd, _rotary_bwd)
