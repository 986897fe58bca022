"""Autoencoders, plain and variational (Kingma and Welling, 2014)."""

import math
from collections.abc import Sequence

import jax.numpy as jnp
from flax import nnx
from jax import Array

from functional_nn import ops
from functional_nn.models._mlp import MLP


class Autoencoder(nnx.Module):
    """An MLP down to a short code, and its mirror image back. For images, it gives logits.

    Args:
        input_shape: The shape of one example.
        hidden: The encoder's hidden widths.
        latent: The length of the code.
        rngs: The source of the initial weights.
    """

    _values_per_latent = 1

    splits_batches = True

    def __init__(
        self,
        input_shape: Sequence[int],
        *,
        hidden: Sequence[int] = (256,),
        latent: int = 32,
        rngs: nnx.Rngs,
    ) -> None:
        self.input_shape, self.latent = tuple(input_shape), latent
        self.encoder = MLP(input_shape, self._values_per_latent * latent, hidden=hidden, rngs=rngs)
        self.decoder = MLP(latent, math.prod(input_shape), hidden=hidden[::-1], rngs=rngs)

    def encode(self, x: Array) -> Array:
        """The codes, ``[batch, latent]``."""
        return self.encoder(x)[:, : self.latent]

    def decode(self, codes: Array) -> Array:
        """The examples that ``codes`` stand for."""
        return self.decoder(codes).reshape(-1, *self.input_shape)

    def __call__(self, x: Array) -> Array:
        return self.decode(self.encode(x))


class VAE(Autoencoder):
    """An autoencoder whose codes are Gaussians, held near a standard normal prior.

    It takes the arguments of :class:`Autoencoder`. ``encode`` gives the Gaussians' means.
    """

    _values_per_latent = 2

    def __init__(
        self,
        input_shape: Sequence[int],
        *,
        hidden: Sequence[int] = (256,),
        latent: int = 20,
        rngs: nnx.Rngs,
    ) -> None:
        super().__init__(input_shape, hidden=hidden, latent=latent, rngs=rngs)
        self.rngs = rngs["noise"].fork()

    def sample_codes(self, x: Array) -> tuple[Array, Array]:
        """A draw of each example's code, and its distribution's KL divergence from the prior."""
        mean, log_variance = jnp.split(self.encoder(x), 2, axis=-1)
        divergence = 0.5 * (mean**2 + jnp.expm1(log_variance) - log_variance).sum(axis=-1)
        return mean + ops.sample_normal(jnp.exp(log_variance / 2), self.rngs()), divergence
