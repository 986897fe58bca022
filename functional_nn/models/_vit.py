"""The Vision Transformer (Dosovitskiy et al., 2021), which is also DINOv2's network."""

from functools import partial
from typing import Literal

import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax import Array

from functional_nn import layers, ops
from functional_nn.layers._arguments import read
from functional_nn.models._block import TransformerBlock
from functional_nn.ops.core._checks import as_floating


class VisionTransformer(nnx.Module):
    """A class token and an image's patches, through blocks that normalise first.

    Images may have any size. The learnt positions are interpolated to their grid of patches, and
    pixels beyond the last whole patch are left out.

    Args:
        features: The width of the model, a multiple of ``heads``.
        heads: The number of attention heads.
        inner: The width of the feed-forward networks.
        depth: The number of blocks.
        image_size: The side of the images that the positions are learnt for.
        patch: The side of a patch.
        in_features: The images' channels.
        activation: The feed-forward networks', by name.
        eps: That of the layer norms.
        layer_scale: Whether each branch ends in a learnt factor for each feature.
        dropout: The rate on the embeddings and on each branch's output.
        attention_dropout: The rate on the attention weights.
        pooling: An image's vector is the ``"first"`` token's, or ``"both"`` that and the mean of
            the patches, side by side.
        outputs: The size of a head on that vector, if there is to be one.
        rngs: The source of the initial weights and of dropout.
    """

    def __init__(
        self,
        *,
        features: int,
        heads: int,
        inner: int,
        depth: int,
        image_size: int = 224,
        patch: int = 16,
        in_features: int = 3,
        activation: str = "gelu",
        eps: float = 1e-6,
        layer_scale: bool = False,
        dropout: float = 0.0,
        attention_dropout: float = 0.0,
        pooling: Literal["first", "both"] = "first",
        outputs: int | None = None,
        rngs: nnx.Rngs,
    ) -> None:
        self.patch, self.side, self.pooling = patch, image_size // patch, pooling
        norm, small = partial(layers.LayerNorm, eps=eps), nnx.initializers.normal(0.02)
        self.patches = layers.Conv2d(
            in_features, features, patch, stride=patch, padding="VALID", rngs=rngs
        )
        self.class_token = nnx.Param(small(rngs.params(), (1, 1, features)))
        self.positions = nnx.Param(small(rngs.params(), (1, 1 + self.side**2, features)))
        self.dropout = layers.Dropout(dropout, rngs=rngs)
        self.blocks = nnx.List(
            TransformerBlock(
                features,
                heads,
                inner,
                norm=norm,
                activation=activation,
                layer_scale=layer_scale,
                dropout=dropout,
                attention_dropout=attention_dropout,
                rngs=rngs,
            )
            for _ in range(depth)
        )
        self.norm = norm(features)
        pooled = features * (2 if pooling == "both" else 1)
        self.head = layers.Dense(pooled, outputs, rngs=rngs) if outputs else None

    def __call__(self, x: Array) -> Array:
        """Logits for ``[batch, height, width, channels]``; without a head, :meth:`features`."""
        features = self.features(x)
        return features if self.head is None else self.head(features)

    def features(self, x: Array) -> Array:
        """Each image's vector, which is what a head sees."""
        if self.pooling == "both":
            tokens = self.tokens(x)
            return jnp.concatenate([tokens[:, 0], tokens[:, 1:].mean(1)], axis=-1)
        *earlier, last = self.blocks
        x = self._embed(x)
        for block in earlier:
            x = block(x)
        return self.norm(last.first_token(x))[:, 0]

    def tokens(self, x: Array) -> Array:
        """The vectors of the class token and of each patch: ``[batch, 1 + patches, features]``."""
        x = self._embed(x)
        for block in self.blocks:
            x = block(x)
        return self.norm(x)

    def _embed(self, x: Array) -> Array:
        x, patch = as_floating("VisionTransformer", x), self.patch
        channels, features = self.patches.in_features, self.patches.out_features
        if x.ndim != 4 or x.shape[3] != channels or min(x.shape[1:3]) < patch:
            raise ValueError(
                f"VisionTransformer: x has shape {x.shape}, but needs to be [batch, height, width, "
                f"{channels}], with sides of at least {patch}. For NCHW input, pass "
                "x.transpose(0, 2, 3, 1)."
            )
        batch, rows, columns = x.shape[0], x.shape[1] // patch, x.shape[2] // patch
        # Patches do not overlap, so their convolution is one matrix product.
        x = x[:, : rows * patch, : columns * patch]
        x = x.reshape(batch, rows, patch, columns, patch * channels)
        x = x.swapaxes(2, 3).reshape(batch, rows * columns, patch * patch * channels)
        x = ops.dense(x, self.patches.kernel[...].reshape(-1, features), read(self.patches.bias))
        first = jnp.broadcast_to(self.class_token[...], (batch, 1, features))
        return self.dropout(jnp.concatenate([first, x], 1) + self._positions(rows, columns))

    def _positions(self, rows: int, columns: int) -> Array:
        learnt, side = self.positions[...], self.side
        if rows == columns == side:
            return learnt
        grid = learnt[0, 1:].reshape(side, side, -1)
        grid = jnp.einsum("ri,ijf->rjf", _bicubic(side, rows), grid, precision="highest")
        grid = jnp.einsum("cj,rjf->rcf", _bicubic(side, columns), grid, precision="highest")
        return jnp.concatenate([learnt[:, :1], grid.reshape(1, rows * columns, -1)], 1)


def _bicubic(old: int, new: int) -> np.ndarray:
    """The ``[new, old]`` weights of PyTorch's bicubic resizing, which the checkpoints expect.

    It is Keys' kernel with ``a = -0.75`` and repeated edges. ``jax.image.resize`` has ``-0.5``.
    """
    centres = (np.arange(new)[:, None] + 0.5) * old / new - 0.5
    taps = np.floor(centres).astype(int) + np.arange(-1, 3)
    d, a = np.abs(centres - taps), -0.75
    shares = np.where(d <= 1, ((a + 2) * d - (a + 3)) * d * d + 1, a * (((d - 5) * d + 8) * d - 4))
    weights = np.zeros((new, old), np.float32)
    np.add.at(weights, (np.arange(new)[:, None], taps.clip(0, old - 1)), shares)
    return weights
