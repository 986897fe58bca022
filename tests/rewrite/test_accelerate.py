"""`accelerate`, against the same functions run by lax."""

import re
from functools import partial
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx
from fnn_kernels.dispatch.operation import Call
from fnn_kernels.spatial import convolution, pooling
from jax import lax

from functional_nn import accelerate
from tests.ops.table import run_once
from tests.support.definitions import without_kernels  # noqa: F401

CONVOLUTION = {convolution.result, convolution.kernel_gradient}
MAX_POOLING = {pooling.maximum, pooling.maximum_with_positions, pooling.maximum_gradient}
SUM_POOLING = {pooling.total, pooling.total_gradient}


def normal(*shape):
    return np.random.default_rng(shape).normal(size=shape).astype(np.float32)


def conv(x, kernel, stride=1):
    numbers = ("NHWC", "HWIO", "NHWC")
    return lax.conv_general_dilated(x, kernel, (stride, stride), "SAME", dimension_numbers=numbers)


def gradient(fn, arguments):
    """The value and all gradients, for an uneven cotangent."""

    def loss(*args):
        y = fn(*args)
        return jnp.sum(y * normal(*y.shape)), y

    return jax.grad(loss, range(arguments), has_aux=True)


def assert_same(got, want):
    for a, b in zip(jax.tree.leaves(got), jax.tree.leaves(want), strict=True):
        assert (a.shape, a.dtype) == (b.shape, b.dtype)
        np.testing.assert_allclose(a, b, rtol=1e-4, atol=1e-4)


def lowered(fn, *args):
    """The kernels in the program, and "xla" if it has any window of XLA's."""
    found = set()

    def record(call, *arrays):
        found.add(call.operation)
        return [jnp.zeros(y.shape, y.dtype) for y in jax.eval_shape(call.definition, *arrays)]

    with mock.patch.object(Call, "kernel", record):
        text = jax.jit(lambda *args: fn(*args)).lower(*args).as_text()
    return found | ({"xla"} if re.search("stablehlo.(convolution|reduce_window)", text) else set())


def random_convolution(rng, ranks=(1, 3)):
    rank = int(rng.integers(*ranks))
    feature_groups, batch_groups = [(1, 1), (1, 1), (2, 1), (1, 2)][rng.integers(4)]

    def each(low, high):
        return tuple(rng.integers(low, high, rank).tolist())

    specs = [tuple(rng.permutation(rank + 2).tolist()) for _ in range(3)]
    lhs = np.array([2 * batch_groups, 3 * feature_groups, *each(7, 10)])[np.argsort(specs[0])]
    rhs = np.array([4, 3, *each(1, 4)])[np.argsort(specs[1])]
    fn = partial(
        lax.conv_general_dilated,
        window_strides=each(1, 4) if rng.random() < 0.7 else (1,) * rank,
        padding=tuple(zip(each(-1, 4), each(-1, 4), strict=True)),
        lhs_dilation=each(1, 3) if rng.random() < 0.3 else None,
        rhs_dilation=each(1, 3),
        dimension_numbers=lax.ConvDimensionNumbers(*specs),
        feature_group_count=feature_groups,
        batch_group_count=batch_groups,
    )
    return fn, normal(*lhs.tolist()), normal(*rhs.tolist())


def random_pooling(rng):
    rank = int(rng.integers(2, 6))
    window, strides, padding = [1] * rank, [1] * rank, [(0, 0)] * rank
    for axis in rng.permutation(rank)[: rng.integers(1, 3)]:
        window[axis], strides[axis] = rng.integers(1, 4, 2).tolist()
        padding[axis] = tuple(rng.integers(0, window[axis], 2).tolist())
    start, combine = [(-np.inf, lax.max), (0.0, lax.add)][rng.integers(2)]
    x = normal(*rng.integers(3, 7, rank).tolist()).round()  # Rounding makes ties.
    return lambda x: lax.reduce_window(x, start, combine, window, strides, padding), x


@pytest.mark.usefixtures("without_kernels")
@pytest.mark.parametrize("seed", range(6))
@pytest.mark.parametrize(
    "draw", [random_convolution, partial(random_convolution, ranks=(3, 4)), random_pooling]
)
def test_any_geometry_and_layout_gives_the_same_values(draw, seed):
    fn, *args = draw(np.random.default_rng(seed))
    plain = gradient(fn, len(args))
    # In float32, XLA's CPU convolution gives wrong values for some negative paddings.
    with jax.enable_x64():
        want = jax.tree.map(np.float32, run_once(plain, *map(np.float64, args)))
    assert_same(run_once(accelerate(plain), *args), want)


@pytest.mark.usefixtures("without_kernels")
@pytest.mark.parametrize(
    ("window", "stride", "padding", "dilation", "groups"),
    [(2, 2, (1, 1), 1, 1), (4, 2, (2, 2), 1, 2), (3, 3, (0, 4), 2, 1), (3, 2, (3, -1), 1, 4)],
)
def test_a_transposed_convolution_has_a_kernel_gradient(window, stride, padding, dilation, groups):
    """Taken as one more transposed convolution, it would have a window as large as the image."""

    def fn(x, kernel):
        sizes = (1, 1), [padding] * 2, (stride, 2), (dilation, 1)
        return lax.conv_general_dilated(x, kernel, *sizes, ("NHWC", "HWIO", "NHWC"), groups)

    args = normal(2, 7, 9, 8), normal(window, 3, 8 // groups, 4)
    with jax.enable_x64():
        want = jax.tree.map(np.float32, run_once(gradient(fn, 2), *map(np.float64, args)))
    assert_same(run_once(accelerate(gradient(fn, 2)), *args), want)
    assert lowered(accelerate(gradient(fn, 2)), *args) == CONVOLUTION


def test_a_flax_cnn_runs_on_the_kernels_with_grad_on_either_side():
    def cnn(x, first, second):
        x = nnx.max_pool(nnx.relu(conv(x, first)), (2, 2), (2, 2))
        return nnx.avg_pool(conv(x, second, stride=2), (2, 2), (2, 2))

    args = normal(2, 16, 16, 2), normal(3, 3, 2, 4), normal(3, 3, 4, 4)
    want = run_once(gradient(cnn, 3), *args)
    for fn in (accelerate(gradient(cnn, 3)), gradient(accelerate(cnn), 3)):
        assert_same(run_once(fn, *args), want)
        assert lowered(fn, *args) == CONVOLUTION | MAX_POOLING | SUM_POOLING


@jax.custom_vjp
def with_custom_vjp(x, kernel):
    return conv(x, kernel)


with_custom_vjp.defvjp(
    lambda x, kernel: (conv(x, kernel), (x, kernel)),
    lambda saved, dy: jax.vjp(conv, *saved)[1](3 * dy),
)


@jax.custom_jvp
def with_custom_jvp(x, kernel):
    return conv(x, kernel)


with_custom_jvp.defjvps(lambda t, y, x, kernel: 3 * conv(t, kernel), lambda t, y, x, _: conv(x, t))


def in_shard_map(x, kernel):
    mesh, rows = jax.make_mesh((1,), ("i",), (jax.sharding.AxisType.Auto,)), jax.P("i")
    return jax.shard_map(conv, mesh=mesh, in_specs=(rows, jax.P()), out_specs=rows)(x, kernel)


NESTINGS = {
    "jit": jax.jit(conv),
    "scan": lambda x, k: lax.scan(lambda x, _: (conv(x, k), None), x, length=2)[0],
    "cond": lambda x, k: lax.cond(x.sum() < 1e9, conv, lambda x, k: x, x, k),
    "remat": jax.checkpoint(conv),
    "custom_vjp": with_custom_vjp,
    "custom_jvp": with_custom_jvp,
    "shard_map": in_shard_map,
}


@pytest.mark.parametrize("name", NESTINGS)
def test_nested_programs_are_reached(name):
    fn, args = NESTINGS[name], (normal(2, 4, 4, 3), normal(3, 3, 3, 3) / 4)
    inside, outside = accelerate(gradient(fn, 2)), gradient(accelerate(fn), 2)
    assert lowered(inside, *args) == lowered(outside, *args) <= CONVOLUTION
    assert_same(run_once(outside, *args), run_once(gradient(fn, 2), *args))


def test_while_loops_vmap_and_higher_derivatives():
    x, kernel = normal(2, 4, 4, 3), normal(3, 3, 3, 3) / 4

    def repeated(x, kernel):
        return lax.while_loop(lambda s: s[0] < 2, lambda s: (s[0] + 1, conv(s[1], kernel)), (0, x))

    def program(wrap, x, kernel):
        grad = jax.grad(lambda kernel, x: jnp.sin(wrap(conv)(x, kernel)).sum())
        per_example = jax.vmap(grad, (None, 0))(kernel, x[:, None])
        return wrap(repeated)(x, kernel), per_example, jax.jvp(grad, (kernel, x), (kernel, x))

    fast = partial(program, accelerate)
    assert lowered(fast, x, kernel) <= CONVOLUTION
    assert_same(run_once(fast, x, kernel), run_once(partial(program, lambda fn: fn), x, kernel))


def test_nan_and_infinity_are_pooled_as_lax_pools_them():
    fn = gradient(lambda x: nnx.max_pool(x, (2,), (2,), padding=((1, 1),)), 1)
    fast, plain = jax.jit(accelerate(fn)), jax.jit(fn)
    for row in ([0, np.nan, 1, 1, np.nan, 2], [-np.inf, 1, 1, -np.inf, -np.inf, 2]):
        x = np.float32(row).reshape(1, -1, 1)
        assert_same(fast(x), plain(x))


def test_what_has_no_kernel_runs_unchanged():
    def fn(volume, integers):
        return (
            lax.conv(volume[..., None], volume[:, :, :2, :2, :2, None], (1, 1, 1, 1), "VALID"),
            lax.reduce_window(integers, np.int32(0), lax.add, (2,), (1,), "SAME"),
            lax.reduce_window(volume, -np.inf, lax.max, (1, 1, 2, 2, 2), (1,) * 5, "VALID"),
        )

    args = normal(1, 2, 3, 3, 3), np.arange(5, dtype=np.int32)
    assert_same(run_once(accelerate(fn), *args), run_once(fn, *args))
    assert lowered(accelerate(fn), *args) == {"xla"}


def test_other_platforms_and_exports_hold_no_kernel():
    fn, args = jax.jit(accelerate(gradient(conv, 2))), (normal(2, 4, 4, 3), normal(3, 3, 3, 3))
    assert "custom_call" not in fn.trace(*args).lower(lowering_platforms=("cuda",)).as_text()
    assert_same(jax.export.export(fn)(*args).call(*args), gradient(conv, 2)(*args))


@pytest.mark.skipif(jax.device_count() < 2, reason="needs two devices")
@pytest.mark.parametrize("axis_type", [jax.sharding.AxisType.Auto, jax.sharding.AxisType.Explicit])
def test_a_sharded_batch_is_not_gathered(axis_type):
    fn = gradient(lambda x, kernel: nnx.max_pool(conv(x, kernel), (2, 2), (2, 2)), 2)
    x, kernel = normal(2, 4, 4, 3), normal(3, 3, 3, 3)
    want = run_once(fn, x, kernel)
    with jax.set_mesh(jax.make_mesh((2,), ("i",), (axis_type,))):
        x, kernel = jax.device_put((x, kernel), (jax.P("i"), jax.P()))
        compiled = jax.jit(accelerate(fn)).lower(x, kernel).compile()
        assert "all-gather" not in compiled.as_text()
        assert_same(compiled(x, kernel), want)


def test_results_that_do_not_depend_on_an_argument_are_not_mapped_or_differentiated():
    fn = accelerate(lambda x, w: (x * w, jnp.sin(w), jnp.argmax(x)))
    x, w = normal(4, 3), normal(3)
    assert_same(
        jax.vmap(fn, (0, None), (0, None, 0))(x, w), (x * w, np.sin(w), np.int32(x.argmax(1)))
    )

    def loss(x):
        y, constant, _ = fn(x, w)
        return (y + jax.pure_callback(np.cos, jax.typeof(w), constant)).sum()

    assert_same(jax.grad(loss)(x), np.broadcast_to(w, x.shape))


def test_effects_collectives_and_forward_mode_through_a_loop():
    seen = []

    def fn(x):
        jax.debug.callback(seen.append, x, ordered=False)
        y = lax.while_loop(lambda s: s[0] < 2, lambda s: (s[0] + 1, jnp.sin(s[1])), (0, x))[1]
        return lax.psum(y, "examples") * x

    x = normal(3)
    got, want = (
        jax.jvp(jax.vmap(each, axis_name="examples"), (x,), (x,)) for each in (accelerate(fn), fn)
    )
    assert_same(got, want)
    jax.effects_barrier()
    assert len(seen) == 6


def test_an_eager_call_compiles_only_once():
    fn, args = (
        accelerate(lambda x, k: jax.nn.relu(conv(x, k))),
        (normal(2, 4, 4, 3), normal(3, 3, 3, 3)),
    )
    fn(*args)
    with mock.patch("functional_nn.rewrite._accelerate.Plan", side_effect=AssertionError):
        assert_same(fn(-args[0], args[1]), jax.nn.relu(-conv(*args)))
