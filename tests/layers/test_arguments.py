"""Layers read and write their variables as Flax does, whatever kind those are."""

import jax
import jax.numpy as jnp
import pytest
from flax import nnx
from numpy.testing import assert_array_equal

from functional_nn import layers, ops


class Doubled(nnx.Param):
    def get_value(self, **options):
        return 2 * super().get_value(**options)


KINDS = {
    "subclass": Doubled,
    "hook": lambda x: nnx.Param(x, on_get_value=lambda variable, value: 2 * value),
    "ref": lambda x: nnx.Param(2 * x, ref=True),
}


@pytest.mark.filterwarnings("ignore:Variable hooks")
@pytest.mark.parametrize("kind", KINDS)
def test_unusual_variables_are_read_through_flax(kind):
    layer = layers.Dense(3, 2, rngs=nnx.Rngs(0))
    layer.kernel = KINDS[kind](jnp.ones((3, 2)))
    assert layer(jnp.ones(3)).tolist() == [6, 6]


def test_dropout_draws_the_keys_of_its_stream():
    layer, twin = (layers.Dropout(0.5, rngs=nnx.Rngs(0)) for _ in range(2))
    x = jnp.ones(64)
    for call in (layer, lambda x: nnx.jit(layers.Dropout.__call__)(layer, x), layer):
        assert_array_equal(call(x), ops.dropout(x, twin.rngs(), rate=0.5))
    with pytest.raises(Exception, match="Cannot mutate"):
        jax.jit(lambda x: layer(x))(x)


def test_embedding_gives_its_dtype_and_keeps_its_table_wide():
    layer = layers.Embedding(5, 3, dtype=jnp.bfloat16, rngs=nnx.Rngs(0))
    vectors = layer(jnp.array([1]))
    assert vectors.dtype == layer.attend(vectors).dtype == jnp.bfloat16
    assert layer.embedding.dtype == jnp.float32
    with pytest.raises(TypeError, match="Embedding: param_dtype=int32"):
        layers.Embedding(5, 3, param_dtype=jnp.int32, rngs=nnx.Rngs(0))


@pytest.mark.parametrize("kind", [layers.Dense, layers.FeedForward, layers.MultiHeadAttention])
def test_dense_layers_refuse_integer_parameters(kind):
    with pytest.raises(TypeError, match="param_dtype=int32"):
        kind(4, 2, param_dtype=jnp.int32, rngs=nnx.Rngs(0))
