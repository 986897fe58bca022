"""The dropout layer."""

from collections.abc import Callable
from functools import partial
from typing import Any

import jax
from flax import nnx
from jax import Array

from functional_nn import ops
from functional_nn.layers._arguments import check_rngs, read, write
from functional_nn.ops.core._compiled import compiled


@partial(jax.jit, inline=True)
def _draw(key: Array, count: Array) -> tuple[Array, Array]:
    """A stream's next key and count, as Flax forms them, but in one compiled call."""
    return jax.random.fold_in(key, count), count + 1


@partial(compiled, static=("rate",), name="Dropout")
def _draw_and_drop(key: Array, count: Array, x: Array, rate: float) -> tuple[Array, Array]:
    key, count = _draw(key, count)
    return ops.dropout(x, key, rate=rate), count


class Dropout(nnx.Module):
    """``ops.dropout`` with its own stream of keys. It does nothing after ``model.eval()``.

    Args:
        rate: The probability, from 0 to 1, that an element is dropped.
        rngs: The source of the stream, which is forked from ``rngs.dropout``.

    Example:
        >>> import jax.numpy as jnp
        >>> layer = Dropout(0.5, rngs=nnx.Rngs(0))
        >>> layer.eval()
        >>> layer(jnp.ones(3)).tolist()
        [1.0, 1.0, 1.0]
    """

    def __init__(self, rate: float, *, rngs: nnx.Rngs) -> None:
        if not 0 <= rate <= 1:
            raise ValueError(f"Dropout: rate={rate} must be from 0 to 1.")
        check_rngs(self, rngs)
        self.rate = rate
        self.deterministic = False
        self.rngs = rngs["dropout"].fork()

    @property
    def active(self) -> bool:
        """Whether calls drop anything."""
        return self.rate > 0 and not self.deterministic

    def __call__(self, x: Array, *, key: Array | None = None) -> Array:
        """Drop elements of ``x``. Pass a key inside ``lax.scan``, where no stream can advance."""
        if not self.active:
            return x
        if key is not None:
            return ops.dropout(x, key, rate=self.rate)
        return self._advance(_draw_and_drop, x, self.rate)

    def next_key(self) -> Array:
        """A key from the stream, for an operator that applies the dropout itself."""
        return self._advance(_draw)

    def _advance(self, function: Callable[..., tuple[Array, Array]], *arguments: Any) -> Array:
        result, count = function(read(self.rngs.key), read(self.rngs.count), *arguments)
        write(self.rngs.count, count)
        return result

    def set_view(self, deterministic: bool | None = None) -> None:
        """Lets ``nnx.view`` switch the mode."""
        if deterministic is not None:
            self.deterministic = deterministic
