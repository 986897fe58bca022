"""Programs that keep their channels first, as Equinox does, under `accelerate`."""

import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

from functional_nn import accelerate
from tests.rewrite.test_fusion import _small_arrays_count_as_large, cases, check, normals  # noqa: F401


def convolve(x, kernel):
    return lax.conv(x, kernel, (1,) * (x.ndim - 2), "SAME")


def pool(x):
    return lax.reduce_window(x, -jnp.inf, lax.max, (1, 1, 2, 2), (1, 1, 2, 2), "VALID")


def group_norm(x, scale):
    y = jax.nn.standardize(x.reshape(len(x), 3, -1)).reshape(x.shape)
    return y * scale[:, None, None]


BETWEEN = {
    "bias and pooling": lambda x, v: pool(jax.nn.relu(x + v[:, None, None])),
    "batch norm": lambda x, v: jnp.tanh(jax.nn.standardize(x, (0, 2, 3)) * v[:, None, None]),
    "group norm": group_norm,
    "group norm by example": lambda x, v: jax.vmap(lambda x: group_norm(x[None], v)[0])(x),
    "over the channels": lambda x, v: jax.nn.softmax(x * v[:, None, None], 1),
    "along a row": lambda x, v: x - x.max(3, keepdims=True) * v[: x.shape[2], None],
    "gate": lambda x, v: x * jax.nn.sigmoid(x.mean((2, 3), keepdims=True) + v[:, None, None]),
    "across the axes": lambda x, v: jnp.tanh(x.reshape(-1, 20) * jnp.tile(v, 2)[:20]).reshape(
        x.shape
    ),
    "rows of its own": lambda x, v: jax.nn.softmax(x.reshape(-1, 96) * v[0]).reshape(x.shape),
    "choice": lambda x, v: jnp.where(x[:1, :1] > 0, jnp.clip(x, -1, 1), v[:, None, None]),
}


@pytest.mark.parametrize("name", cases(BETWEEN, "bias and pooling", "group norm"))
def test_values_and_gradients(name):
    def network(x, first, vector, second):
        return convolve(BETWEEN[name](convolve(x, first / 4), vector), second)

    check(network, normals((4, 2, 8, 10), (12, 2, 3, 3), (12,), (5, 12, 3, 3)), sides=["outside"])


@pytest.mark.slow
@pytest.mark.parametrize("spatial", [(50,), (4, 3, 5)])
def test_lines_and_volumes(spatial):
    def network(x, kernel):
        y = convolve(x, kernel / 8)
        return convolve(x + jax.nn.gelu(jax.nn.standardize(y, 1)), kernel)

    check(network, normals((3, 6, *spatial), (6, 6, *(3,) * len(spatial))))


def test_a_single_output_whose_cotangent_is_a_literal():
    x, kernel = normals((1, 8, 8, 8), (1, 8, 8, 8))
    gradient = jax.grad(lambda x: lax.conv(x, kernel, (1, 1), "VALID").sum())
    np.testing.assert_allclose(jax.jit(accelerate(gradient))(x), kernel, rtol=1e-6)


def test_no_image_is_transposed_between_the_kernels():
    def loss(weights, x):
        first, vector, second = weights
        return convolve(BETWEEN["bias and pooling"](convolve(x, first), vector), second).sum()

    x, *weights = normals((8, 2, 20, 22), (24, 2, 3, 3), (24,), (5, 24, 3, 3))
    program = jax.jit(jax.grad(accelerate(loss))).lower(weights, x).compile().as_text()
    entry = program[program.index("ENTRY") :]
    moved = re.findall(r"%\S*(?:transpose|copy)\S* = f32\[([\d,]+)\]", entry)
    assert "fnn_" in entry
    assert max(np.prod(list(map(int, shape.split(",")))) for shape in moved) < 8 * 24 * 10 * 11
