import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx
from numpy.testing import assert_allclose, assert_array_equal

from functional_nn import layers


def normal(*shape):
    return np.random.default_rng(shape).normal(size=shape).astype(np.float32)


def test_dense_computes_in_its_dtype():
    layer = layers.Dense(3, 4, activation="relu", dtype=jnp.bfloat16, rngs=nnx.Rngs(0))
    y = layer(normal(2, 3))
    assert (y.dtype, layer.kernel.dtype) == (jnp.bfloat16, jnp.float32)
    assert_allclose(np.float32(y), np.maximum(normal(2, 3) @ layer.kernel[...], 0), atol=0.03)


def test_dropout_advances_in_training_and_rests_in_evaluation():
    layer, x = layers.Dropout(0.5, rngs=nnx.Rngs(0)), jnp.ones(64)
    assert (layer(x) != layer(x)).any()
    assert_array_equal(nnx.view(layer, deterministic=True)(x), x)
    layer.eval()
    assert_array_equal(layer(x), x)


def test_norms_agree_with_flax():
    x = 3 + normal(6, 2, 4)
    ours = layers.BatchNorm(4, rngs=nnx.Rngs(0))
    stock = nnx.BatchNorm(4, momentum=0.9, rngs=nnx.Rngs(0))
    assert_allclose(ours(x), stock(x), atol=1e-5)
    ours(x[:0])  # An empty batch must leave the statistics alone.
    ours.eval(), stock.eval()
    assert_allclose(ours(x), stock(x), atol=1e-5)
    stock = nnx.LayerNorm(4, epsilon=1e-5, rngs=nnx.Rngs(0))
    assert_allclose(layers.LayerNorm(4)(x), stock(x), atol=1e-4)


def test_tied_embedding():
    layer = layers.Embedding(5, 3, rngs=nnx.Rngs(0))
    table = np.asarray(layer.embedding[...])
    assert_allclose(layer.attend(layer(np.array([4, 0]))), table[[4, 0]] @ table.T, atol=1e-6)


@pytest.mark.parametrize("options", [{}, {"key_heads": 1, "rotary_base": 100, "window": 1}])
def test_cached_decoding_equals_causal_attention(options):
    layer = layers.MultiHeadAttention(8, 2, dropout=0.5, **options, rngs=nnx.Rngs(0))
    x = normal(2, 4, 8)
    noisy = layer(x, causal=True)
    layer.eval()
    step = jax.jit(layer.step)
    first, cache = step(x[:, :2], layer.empty_cache(2, 5), 0)
    second, cache = step(x[:, 2:], cache, 2)
    whole = layer(x, causal=True)
    assert_allclose(np.concatenate([first, second], 1), whole, atol=1e-5)
    assert np.abs(noisy - whole).max() > 0.1
    assert np.isnan(step(x[:, 2:], cache, 4)[0]).all()
    with pytest.raises(IndexError, match="position"):
        layer.step(x[:, 2:], cache, 4)


@pytest.mark.parametrize(
    ("kind", "layer_norm"), [(layers.RNN, False), (layers.GRU, False), (layers.LSTM, True)]
)
def test_recurrent_steps_equal_the_sequence_and_train_every_parameter(kind, layer_norm):
    layer = kind(2, 3, layer_norm=layer_norm, learn_initial_state=True, rngs=nnx.Rngs(0))
    layer.start[...] += 0.5

    def loss(layer, x):
        outputs, _ = layer(x)
        first, state = layer.step(x[:, 0], layer.initial_state(4))
        return outputs.sum(), (outputs, jnp.stack([first, layer.step(x[:, 1], state)[0]], 1))

    gradients, (outputs, stepped) = nnx.jit(nnx.grad(loss, has_aux=True))(layer, normal(4, 2, 2))
    assert_allclose(stepped, outputs, atol=1e-6)
    assert all(np.all(gradient != 0) for gradient in jax.tree.leaves(gradients))


@pytest.mark.parametrize("layer", [layers.Dense, layers.Embedding, layers.GRU])
def test_a_bare_seed_is_refused(layer):
    with pytest.raises(TypeError, match=rf"{layer.__name__}: .* Pass rngs=nnx.Rngs"):
        layer(2, 2, rngs=0)


def test_an_activation_is_checked_when_the_layer_is_made():
    with pytest.raises(TypeError, match=r"Dense: activation is a function, .* 'gelu'"):
        layers.Dense(2, 2, activation=jax.nn.gelu, rngs=nnx.Rngs(0))


def test_the_backward_direction_starts_at_each_sequences_own_end():
    layer, x = layers.Bidirectional(layers.LSTM, 2, 3, rngs=nnx.Rngs(0)), normal(2, 4, 2)
    outputs, (_, final) = layer(x, lengths=[4, 2])
    layer.backward.reverse = False
    back, state = layer.backward(x[1:, 1::-1])
    want = np.concatenate([layer.forward(x[1:, :2])[0], back[:, ::-1]], -1)
    assert_allclose(outputs[1], np.pad(want[0], ((0, 2), (0, 0))), atol=1e-6)
    assert_allclose(np.stack(final)[:, 1:], np.stack(state), atol=1e-6)
    with pytest.raises(TypeError, match="classes RNN, GRU and LSTM"):
        layers.Bidirectional(layer.forward, 2, 3)


def test_recurrent_layers_compute_in_their_dtype_and_keep_their_parameters():
    full, half = (layers.GRU(2, 3, dtype=dtype, rngs=nnx.Rngs(0)) for dtype in (None, "bfloat16"))
    x = normal(2, 4, 2)
    outputs, state = half(x)
    assert outputs.dtype == state.dtype == half.initial_state(1).dtype == jnp.bfloat16
    assert half.hidden_kernel.dtype == jnp.float32
    assert_allclose(np.float32(outputs), full(x)[0], atol=0.02)
