"""Products, row-wise formulas and attention under `accelerate`, against the same code without."""

import re
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import linen
from jax import lax

from functional_nn import accelerate
from functional_nn.rewrite import _chains, _products
from tests.support.definitions import without_kernels  # noqa: F401
from tests.support.oracles import relative_error


@pytest.fixture(autouse=True)
def _small_arrays_count_as_large(monkeypatch):
    monkeypatch.setattr(_chains, "LEAST_ELEMENTS", 512)
    monkeypatch.setattr(_products, "_LEAST_PRODUCTS", 1)
    monkeypatch.setattr(_products, "_LEAST_EACH", 1)


def cases(every, *quick):
    """Parameters, of which all but the ``quick`` ones run only with the slow tests."""
    return [each if each in quick else pytest.param(each, marks=pytest.mark.slow) for each in every]


def normals(*shapes):
    rng = np.random.default_rng(0)
    return [rng.standard_normal(shape, np.float32) for shape in shapes]


def with_gradients(fn):
    def both(*args):
        y, pull = jax.vjp(fn, *args)
        return y, *pull(np.random.default_rng(1).standard_normal(y.shape).astype(y.dtype))

    return both


def check(fn, args, tolerance=2e-5, sides=("outside", "inside"), in_float64=False):
    """Compares the value and all gradients, with differentiation on either side."""
    with jax.enable_x64(in_float64):
        want = jax.jit(with_gradients(fn))(*(map(np.float64, args) if in_float64 else args))
        want = [np.float32(x) for x in want] if in_float64 else want
    ways = {"outside": with_gradients(accelerate(fn)), "inside": accelerate(with_gradients(fn))}
    for side in sides:
        for a, b in zip(jax.jit(ways[side])(*args), want, strict=True):
            assert (a.shape, a.dtype) == (b.shape, b.dtype)
            a, b = np.float64(a), np.float64(b)
            np.testing.assert_allclose(a, b, atol=tolerance * np.abs(np.nan_to_num(b)).max())


def on_kernels(fn, *args):
    return accelerate(fn).explain(*map(jnp.asarray, args)).partition("Left to XLA")[0]


@pytest.mark.usefixtures("without_kernels")
@pytest.mark.parametrize("seed", cases(range(10), 0, 1, 2))
def test_any_product_in_any_layout(seed):
    rng = np.random.default_rng(seed)
    sizes = dict(zip("abijklmn", rng.integers(1, 5, 8).tolist(), strict=True))
    batch, rows, depth, columns = (s[: rng.integers(3)] for s in ("ab", "ij", "kl", "mn"))
    parts = batch + rows + depth, batch + depth + columns, batch + rows + columns
    a, b, y = ("".join(rng.permutation(list(part))) for part in parts)
    args = normals(*([sizes[axis] for axis in each] for each in (a, b)))
    check(partial(jnp.einsum, f"{a},{b}->{y}"), args)


def test_resizing_runs_on_the_kernels_alone():
    def resize(x):
        return jax.image.resize(x, (2, 9, 8, 32), "linear")

    check(resize, normals((2, 5, 4, 32)), sides=["outside"])
    assert "dot_general" not in jax.jit(accelerate(resize)).lower(*normals((2, 5, 4, 32))).as_text()


def layer(module):
    """A linen layer as a function of its input, scale and bias."""

    def fn(x, scale, bias):
        stats = {"batch_stats": {"mean": bias, "var": scale}}
        variables = {"params": {"scale": scale, "bias": bias}} | stats
        return module.apply(variables, x, mutable="batch_stats")[0]

    return fn


def feed_forward(x, w, b):
    keep = jax.random.bernoulli(jax.random.key(0), 0.8, x.shape)
    hidden = jax.nn.gelu(x @ w + b, approximate=False)
    return x + jnp.where(keep, hidden @ w.T, 0) * jax.nn.sigmoid(x)


def cross_entropy(x, w, b):
    labels = np.arange(80).reshape(2, 40) % 50 - 1  # Some are out of range.
    return optax.softmax_cross_entropy_with_integer_labels(x @ w + b, labels)


IMAGES, ROWS = [(2, 6, 5, 24), (24,), (24,)], [(2, 40, 48), (48, 48), (48,)]
FORMULAS = {
    "layer norm": (lambda x, *w: layer(linen.LayerNorm())(x + x[::-1], *w), IMAGES, "rsqrt"),
    "batch norm": (lambda *a: jax.nn.relu6(layer(linen.BatchNorm(False))(*a)), IMAGES, "sum"),
    "group norm": (lambda *a: jax.nn.silu(layer(linen.GroupNorm(4))(*a)), IMAGES, "logistic"),
    "feed-forward": (feed_forward, ROWS, "product, then add, .*erfc"),
    "cross-entropy": (cross_entropy, ROWS, "reduce_max, .*exp, reduce_sum"),
}


@pytest.mark.parametrize("name", cases(FORMULAS, "layer norm", "feed-forward"))
def test_stock_layers_are_fused(name):
    fn, shapes, expected = FORMULAS[name]
    args = normals(*shapes)
    check(fn, args)
    assert re.search(expected, on_kernels(fn, *args))


def test_a_cross_entropys_gradient_scatters_into_no_rows():
    gradient = jax.jit(jax.grad(lambda *args: accelerate(cross_entropy)(*args).sum()))
    assert "input_batching_dims" not in gradient.lower(*normals(*ROWS)).as_text()


def random_formula(seed):
    """Steps of every kind, each on any earlier values, so that regions could form cycles."""

    def fn(x, w, b):
        rng, values = np.random.default_rng(seed), [x]
        steps = [
            lambda u, v: u * v,
            lambda u, v: jnp.tanh(u) + b,
            lambda u, v: jnp.where(u > 0.1, v, 2.0),
            lambda u, v: u @ w / 4,
            lambda u, v: u - v.mean(-1, keepdims=True),
            lambda u, v: u + v.mean(rng.permutation(3)[: rng.integers(1, 4)], keepdims=True),
            lambda u, v: u + v.max(-1)[:, None, :],
            lambda u, v: u * jnp.sin(v.reshape(2, 8, 32).sum(-1)).repeat(2, 1)[..., None],
            lambda u, v: jax.nn.softmax(u, rng.integers(3)) + v.mT,
            lambda u, v: u + jnp.einsum("bij,bik->jk", u, v)[None] / 32 + v.sum((0, 1)) / 32,
        ]
        for _ in range(10):
            operands = (
                values[-1 - rng.integers(min(len(values), 2))],
                values[rng.integers(len(values))],
            )
            values.append(steps[rng.integers(len(steps))](*operands))
        return values[-1] + values[-2]

    return fn


@pytest.mark.parametrize("seed", cases(range(7)))
def test_random_formulas(seed):
    check(random_formula(seed), normals((2, 16, 16), (16, 16), (16,)), 1e-4, in_float64=True)


def test_nan_and_infinity_go_through_a_formula_as_they_do_in_xla():
    (x,) = normals((40, 32))
    x[0], x[1, 3], x[2, 5], x[3, :9] = -np.inf, np.nan, np.inf, -np.inf
    check(jax.nn.softmax, [x])


VALID = np.arange(32) < np.array([[20], [0]])  # The second example is all padding.
PAIRS = VALID[:, None, :, None] & VALID[:, None, None, :]


def heads_first(q, k, v, bias):
    q, k, v = (x.swapaxes(1, 2) for x in (q, k, v))
    scores = jnp.where(PAIRS, q @ k.mT / 3 + bias, -jnp.inf)
    return jax.nn.softmax(scores) @ v


ATTENTIONS = {
    "jax.nn": lambda q, k, v, bias: jax.nn.dot_product_attention(q, k, v, bias[None], PAIRS),
    "grouped and causal": lambda q, k, v, _: jax.nn.dot_product_attention(
        q, k[:, :, :2], v[:, :, :2], is_causal=True
    ),
    "Flax": lambda q, k, v, _: linen.dot_product_attention(
        q, k, v, mask=linen.combine_masks(linen.make_causal_mask(q[:, :, 0, 0]), PAIRS)
    ),
    "rows of -inf": heads_first,
    "in a scan": lambda q, k, v, _: lax.scan(
        jax.checkpoint(lambda q, _: (linen.dot_product_attention(q, k, v), None)), q, length=2
    )[0],
}


def attention_arguments():
    return normals(*[(2, 32, 4, 16)] * 3, (4, 32, 32))


@pytest.mark.parametrize("name", cases(ATTENTIONS, "jax.nn", "grouped and causal"))
def test_attention_becomes_our_operator_with_the_users_edge_cases(name):
    check(ATTENTIONS[name], attention_arguments(), sides=["outside"])
    assert "attention" in on_kernels(ATTENTIONS[name], *attention_arguments())


@pytest.mark.parametrize("has_rule", [False, True])
def test_both_forms_of_jaxs_softmax_are_recognised(has_rule):
    with jax.softmax_custom_jvp(has_rule):
        assert "attention" in on_kernels(heads_first, *attention_arguments())


@jax.custom_jvp
def straight_through(x):
    return jax.nn.softmax(x)


straight_through.defjvps(lambda tangent, y, x: tangent)


def weights_of(q, k, softmax=jax.nn.softmax):
    return softmax(jnp.einsum("bqhd,bkhd->bhqk", q, k))


def weighted(weights, v):
    return jnp.einsum("bhqk,bkhd->bqhd", weights, v)


LOOKALIKES = {
    "over the queries": lambda q, k, v: weighted(
        weights_of(q, k, partial(jax.nn.softmax, axis=2)), v
    ),
    "a rule of its own": lambda q, k, v: weighted(weights_of(q, k, straight_through), v),
    "transposed": lambda q, k, v: weighted(weights_of(q, k).mT, v),
    "weights held constant": lambda q, k, v: weighted(lax.stop_gradient(weights_of(q, k)), v),
    "weights read again": lambda q, k, v: weighted(p := weights_of(q, k), v) + p.max(),
    "dropout": partial(
        linen.dot_product_attention, dropout_rate=0.5, dropout_rng=jax.random.key(0)
    ),
}


@pytest.mark.parametrize("name", LOOKALIKES)
def test_what_only_resembles_attention_is_left(name):
    assert "attention" not in on_kernels(LOOKALIKES[name], *attention_arguments()[:3])


@pytest.mark.slow
def test_a_masked_nan_spreads_as_in_the_users_code():
    q, k, v, bias = attention_arguments()
    v[0, 31, 1, 2] = np.nan
    for fn in (ATTENTIONS["Flax"], ATTENTIONS["grouped and causal"]):
        got, want = (jax.jit(each)(q, k, v, bias) for each in (accelerate(fn), fn))
        np.testing.assert_allclose(got, want, atol=1e-5)


def test_only_the_matmul_setting_and_bfloat16_arrays_allow_16_bits():
    a, b = normals((96, 96), (96, 96))

    def error(precision, dtype=np.float32):
        product = partial(jnp.matmul, precision=precision, preferred_element_type=np.float32)
        x, y = a.astype(dtype), b.astype(dtype)
        return relative_error(accelerate(product)(x, y), np.float64(x) @ np.float64(y))

    assert error(lax.Precision.DEFAULT) < 1e-6
    assert error(None, jnp.bfloat16) < 1e-3
    assert 1e-5 < error("BF16_BF16_F32") < 4e-3
    with jax.default_matmul_precision("bfloat16"):
        assert 1e-5 < error(None) < 4e-3
        assert error("highest") < 1e-6


def test_bfloat16_layers():
    args = [x.astype(jnp.bfloat16) for x in normals(*ROWS)]
    check(lambda x, w, b: jax.nn.softmax(jnp.tanh(x @ w + b)), args, 5e-2, sides=["outside"])


FUNCTIONS = (
    *(jnp.exp, jnp.exp2, jnp.expm1, jnp.log, jnp.log1p, jnp.tanh, jnp.sin, jnp.cos, jnp.sqrt),
    *(lax.logistic, lax.erf, lax.erfc, lax.rsqrt, jnp.sign, jnp.floor, jnp.round, lax.round),
    *(lambda x: x**-3, lambda x: x**1.5, lambda x: 2.5**x, lambda x: x**x, lambda x: 1 / x),
    *(lambda x: jnp.maximum(x, 0), lambda x: lax.clamp(0.0, x, 6.0), jnp.isfinite, jnp.isnan),
)


def test_each_function_keeps_its_extreme_values():
    sizes = np.float32(
        [0, 1e-30, 1e-6, 0.5, 1, 2.5, 3, 9, 20, 80, 100, 1e4, 1e7, 1e30, np.inf, np.nan]
    )
    x = jnp.asarray(np.tile([*sizes, *-sizes], (16, 1)))

    def fn(x):
        return [function(x) for function in FUNCTIONS]

    assert on_kernels(fn, x).count("one pass") == 1
    for number, pair in enumerate(zip(accelerate(fn)(x), jax.jit(fn)(x), strict=True)):
        got, want = (np.float32(each[0]) for each in pair)
        np.testing.assert_allclose(got, want, rtol=1e-5, atol=1e-37, err_msg=f"function {number}")
