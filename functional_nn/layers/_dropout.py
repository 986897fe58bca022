"""The dropout layer."""

from flax import nnx
from jax import Array

from functional_nn import ops
from functional_nn.layers._arguments import check_rngs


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
        return ops.dropout(x, self.rngs() if key is None else key, rate=self.rate)

    def set_view(self, deterministic: bool | None = None) -> None:
        """Lets ``nnx.view`` switch the mode."""
        if deterministic is not None:
            self.deterministic = deterministic
