"""An ensemble of perceptrons that share their weights, for the rows of a table."""

import itertools
from collections.abc import Sequence
from statistics import NormalDist
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax import Array

from functional_nn import ops
from functional_nn.layers import Dense, Dropout

# A number's knots: rising values, and the share of the training rows that lies below each.
Knots = tuple[Sequence[float], Sequence[float]]

_NORMAL = NormalDist()
_NORMAL_RANKS = (0.001, 0.1, 0.5, 0.9, 0.999)
# A wide table's numbers get shorter vectors, so that together they have about this many values.
_NUMBER_FEATURES = 512
# How strongly a number's free curve and its plain value start out and learn, beside its rank.
_CURVE_GAIN, _VALUE_GAIN = 0.5, 0.4
_FEW_CATEGORIES = 50
_JOINED_OUTPUTS = 256
_UNIFORM = nnx.initializers.variance_scaling(1 / 3, "fan_in", "uniform")


class TableEnsemble(nnx.Module):
    """Perceptrons that share every layer, and differ in how they scale each column, and in a head.

    A row of the input holds its numbers, then a position for each column of categories, then the
    positions of each text's words. A position of -1 stands for an unknown category or for no word.

    Args:
        numbers: Each number's knots; or how many numbers there are, if they are standardised.
        outputs: The number of logits or regression targets.
        categories: How many categories each such column has.
        texts: The size of each text's vocabulary, and how many words a row holds of it.
        stretch: For a regression target with a long tail, the arguments of :class:`Stretch`.
        size: The number of members.
        hidden: The width of each hidden layer.
        embedding: The size of a number's vector. A category's is twice, and a text's four times it.
        activation: Follows each hidden layer.
        dropout: The rate after each hidden layer.
        column_dropout: The rate at which each member goes without a column of a row in training.
        rngs: The source of the initial weights and of dropout.

    References:
        Gorishniy, Kotelnikov and Babenko (2025), TabM. Gorishniy, Rubachev and Babenko (2022), On
        embeddings for numerical features in tabular deep learning.

    Example:
        >>> model = TableEnsemble(2, 3, categories=[5], size=4, rngs=nnx.Rngs(0))
        >>> model.members(jnp.array([[0.5, -1.0, 4.0]])).shape
        (1, 4, 3)
    """

    splits_batches = True

    def __init__(
        self,
        numbers: int | Sequence[Knots],
        outputs: int,
        *,
        categories: Sequence[int] = (),
        texts: Sequence[tuple[int, int]] = (),
        stretch: Sequence[float] | None = None,
        size: int = 8,
        hidden: Sequence[int] = (192, 192),
        embedding: int = 4,
        activation: str = "relu",
        dropout: float = 0.1,
        column_dropout: float = 0.0,
        rngs: nnx.Rngs,
    ) -> None:
        if isinstance(numbers, int):
            numbers = [(list(map(_NORMAL.inv_cdf, _NORMAL_RANKS)), _NORMAL_RANKS)] * numbers
        parts: list[_Numbers | _Categories | _Words] = []
        if numbers:
            features = max(1, min(embedding, _NUMBER_FEATURES // len(numbers)))
            parts.append(_Numbers(numbers, features, rngs))
        if categories:
            parts.append(_Categories(categories, 2 * embedding, rngs))
        parts += [_Words(count, length, 4 * embedding, rngs) for count, length in texts]
        self.embeddings = nnx.List(parts)
        # One draw for all of a column's vector, so that each member leans on other columns.
        widths = np.concatenate([part.widths for part in parts])
        draws = jax.random.normal(rngs.params(), (size, len(widths)))
        self.scale = nnx.Param(draws[:, np.repeat(np.arange(len(widths)), widths)])
        sizes = [int(widths.sum()), *hidden]
        self.layers = nnx.List(
            Dense(before, after, activation=activation, kernel_init=_UNIFORM, rngs=rngs)
            for before, after in itertools.pairwise(sizes)
        )
        self.dropout = Dropout(dropout, rngs=rngs)
        self.column_dropout = Dropout(column_dropout, rngs=rngs)
        self.heads = nnx.Param(_uniform(rngs, (size, sizes[-1], outputs), sizes[-1]))
        self.bias = nnx.Param(jnp.zeros((size, outputs)))
        self.stretch = nnx.static(Stretch(*stretch) if stretch else None)

    def __call__(self, x: Array) -> Array:
        """The mean of the :meth:`members`."""
        return self.members(x).mean(axis=1)

    def members(self, x: Array) -> Array:
        """Each member's own result, ``[batch, members, outputs]``. Each is to have its own loss."""
        hidden, heads = self._hidden(x), self.heads[...]
        size, features, outputs = heads.shape
        if size * outputs > _JOINED_OUTPUTS:
            y = jnp.einsum("bmf,mfo->bmo", hidden, heads)
        else:
            # Every head on every member costs less than transposing the members for their own.
            y = ops.dense(hidden, heads.transpose(1, 0, 2).reshape(features, -1))
            y = y.reshape(x.shape[0], size * size, outputs)[:, :: size + 1]
        y += self.bias[...][None]
        return y if self.stretch is None else self.stretch(y)

    def features(self, x: Array) -> Array:
        """The last hidden layer, averaged over the members."""
        return self._hidden(x).mean(axis=1)

    def _hidden(self, x: Array) -> Array:
        x = x.reshape(x.shape[0], -1)
        ends = list(itertools.accumulate(part.inputs for part in self.embeddings))
        if x.shape[1] != ends[-1]:
            raise ValueError(f"TableEnsemble: a row has {x.shape[1]} values, but needs {ends[-1]}.")
        vectors = [
            part(x[:, end - part.inputs : end]).reshape(x.shape[0], sum(part.widths))
            for part, end in zip(self.embeddings, ends, strict=True)
        ]
        x = jnp.concatenate(vectors, axis=1)[:, None] * self.scale[...][None]
        if self.column_dropout.active:
            x *= self._kept_columns(x)
        for layer in self.layers:  # [batch, members, features]
            x = layer(x, dropout=self.dropout)
        return x

    def _kept_columns(self, x: Array) -> Array:
        """A dropout mask for ``[batch, members, features]`` that keeps each column whole."""
        masks = []
        for part in self.embeddings:
            ones = jnp.ones_like(x, shape=(*x.shape[:2], len(part.widths)))
            masks.append(jnp.repeat(self.column_dropout(ones), part.widths[0], axis=2))
        return jnp.concatenate(masks, axis=2)


class Stretch(NamedTuple):
    """``centre + unit * sinh(mean + spread * z)``, whose argument stays from ``low`` to ``high``.

    The network's ``z`` then works on a nearly logarithmic scale, where a long tail is short.
    """

    centre: float
    unit: float
    mean: float
    spread: float
    low: float
    high: float

    def __call__(self, z: Array) -> Array:
        angle = jnp.clip(self.mean + self.spread * z, self.low, self.high)
        y = self.centre + self.unit / 2 * (jnp.exp(angle) - jnp.exp(-angle))
        # The gradient passes as if y were z. That makes squared error the loss that matches this
        # link, as in Poisson regression: its optimum is still the mean, but small values count.
        return jax.lax.stop_gradient(y) + (z - jax.lax.stop_gradient(z))


class _Numbers(nnx.Module):
    """Each number as a vector that runs straight from knot to knot, and is flat beyond them.

    It starts as a mix of the number's rank, on a normal scale, and of its value, so that neither
    skew nor outliers matter. A curve that is free at each knot starts at zero.
    """

    def __init__(self, knots: Sequence[Knots], features: int, rngs: nnx.Rngs) -> None:
        self.inputs, self.widths = len(knots), (features,) * len(knots)
        bins = max(1, *(len(values) - 1 for values, _ in knots))
        # Bins that a number lacks have no slope, and stay empty.
        start, slope, below, rise = layout = np.zeros((4, len(knots), bins), np.float32)
        for index, (values, ranks) in enumerate(knots):
            own, shares = np.s_[index, : len(values) - 1], np.clip(ranks, 1e-3, 1 - 1e-3)
            start[own], slope[own] = values[:-1], 1 / np.maximum(np.diff(values), 1e-30)
            below[own] = shares[:-1] + shares[1:] < 1  # So that the median's vector is zero.
            rise[own] = np.diff([_NORMAL.inv_cdf(share) for share in shares])
        self.bins = nnx.Variable(jnp.asarray(layout))
        self.directions = nnx.Param(_uniform(rngs, (2, len(knots), features), features))
        self.curve = nnx.Param(jnp.zeros((len(knots), features, bins)))

    def __call__(self, x: Array) -> Array:
        start, slope, below, rise = self.bins[...][:, :, None]  # [numbers, 1, bins]
        by_rank, by_value = self.directions[...]  # [numbers, features]
        filled = jnp.clip((x.T[:, :, None] - start) * slope, 0, 1) - below
        steps = _CURVE_GAIN * self.curve[...] + rise * by_rank[:, :, None]
        x = jnp.clip(x, -1e6, 1e6)
        value = _VALUE_GAIN * x * jax.lax.rsqrt(1 + x * x / 9)  # It levels off at three deviations.
        return jnp.einsum("nbk,nfk->bnf", filled, steps) + value[:, :, None] * by_value[None]


class _Categories(nnx.Module):
    """A vector for each category of each column, and before those one for an unknown category."""

    def __init__(self, counts: Sequence[int], features: int, rngs: nnx.Rngs) -> None:
        self.inputs, self.widths = len(counts), (features,) * len(counts)
        self.firsts = tuple(itertools.accumulate((count + 1 for count in counts[:-1]), initial=1))
        # A rare category would keep most of a random start, as noise.
        is_drawn = np.concatenate([[0] + [count <= _FEW_CATEGORIES] * count for count in counts])
        draws = _uniform(rngs, (len(is_drawn), features), features)
        self.table = nnx.Param(draws * is_drawn[:, None].astype(np.float32))

    def __call__(self, x: Array) -> Array:
        return ops.embedding(
            self.table[...], x.astype(jnp.int32) + np.array([self.firsts], np.int32)
        )


class _Words(nnx.Module):
    """The sum of a text's words' vectors, over the square root of their number."""

    def __init__(self, count: int, length: int, features: int, rngs: nnx.Rngs) -> None:
        self.inputs, self.widths = length, (features,)
        self.table = nnx.Param(0.1 * _uniform(rngs, (count, features), features))

    def __call__(self, x: Array) -> Array:
        is_known = (x >= 0).astype(x.dtype)
        weights = is_known * jax.lax.rsqrt(jnp.maximum(is_known.sum(axis=1, keepdims=True), 1))
        vectors = ops.embedding(self.table[...], jnp.maximum(x, 0).astype(jnp.int32))
        return (vectors * weights[:, :, None]).sum(axis=1)


def _uniform(rngs: nnx.Rngs, shape: tuple[int, ...], fan_in: int) -> Array:
    return jax.random.uniform(rngs.params(), shape, minval=-1, maxval=1) / fan_in**0.5
