"""The dropout layer."""

from functools import partial

import jax
from flax import nnx
from jax import Array

from functional_nn import ops
from functional_nn.layers._arguments import check_rngs, optional, write
from functional_nn.ops.core._compiled import compiled


@partial(compiled, name="Dropout")
def _draw_and_drop(x: Array, key: Array, count: Array, rate: float) -> tuple[Array, Array]:
    """Advances the stream as Flax does, but in the operator's own compiled call."""
    return ops.dropout(x, jax.random.fold_in(key, count), rate=rate), count + 1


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
        stream = optional(self.rngs.key), optional(self.rngs.count)
        y, count = _draw_and_drop(x, *stream, self.rate)
        write(self.rngs.count, count)
        return y

    def set_view(self, deterministic: bool | None = None) -> None:
        """Lets ``nnx.view`` switch the mode."""
        if deterministic is not None:
            self.deterministic = deterministic
