"""Every lowering rule, against Pallas's own interpreter."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from fnn_kernels.compiler import TILE_SETS, KernelError, cpu_call, use_cpu
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import triton

SPECIAL = np.float32([0, -0.0, 1, -1, np.inf, -np.inf, np.nan, 1e30, -2.5, 3e9, 0.5])
EDGES = np.int32([0, 1, -1, 7, -7, 31, 32, 2**31 - 1, -(2**31), 40, 3])


def floats(*shape):
    return np.random.default_rng(sum(shape)).standard_normal(shape, np.float32)


def results(*shapes, dtype=np.float32):
    return [jax.ShapeDtypeStruct(shape, dtype) for shape in shapes]


def assert_matches_interpreter(kernel, out_shape, *arrays, **options):
    got = cpu_call(kernel, out_shape, **options)(*arrays)
    want = cpu_call(kernel, out_shape, interpret=True, **options)(*arrays)
    for position, (ours, theirs) in enumerate(zip(got, want, strict=True)):
        if ours.dtype == np.float32:
            np.testing.assert_allclose(ours, theirs, 2e-6, 1e-6, err_msg=f"result {position}")
        else:
            np.testing.assert_array_equal(ours, theirs, err_msg=f"result {position}")


def assert_function_compiles(function, *arrays):
    def widened(*values):
        return [y.astype(np.int32) if y.dtype == bool else y for y in function(*values)]

    def kernel(*refs):
        values = widened(*(ref[...] for ref in refs[: len(arrays)]))
        for ref, value in zip(refs[len(arrays) :], values, strict=True):
            ref[...] = value

    assert_matches_interpreter(kernel, jax.eval_shape(widened, *arrays), *arrays)


def comparisons(x, y):
    return [x < y, x <= y, x > y, x >= y, x == y, x != y, jnp.maximum(x, y), jnp.minimum(x, y)]


def test_float_arithmetic_on_special_values():
    def function(x, y):
        unary = [jnp.negative, abs, jnp.sign, jnp.floor, jnp.ceil, jnp.sqrt, lax.rsqrt, jnp.square]
        unary += [jnp.isfinite, jnp.exp, jnp.log, jnp.tanh, jax.nn.sigmoid, jax.nn.relu]
        casts = [y.astype(dtype) for dtype in (np.int32, np.uint32, bool)]
        others = [x + y, x - y, x * y, x / y, y**3, y**-2, lax.clamp(-1.0, y, 2.0)]
        return [*(f(y) for f in unary), *casts, *others, *comparisons(x, y)]

    assert_function_compiles(function, SPECIAL[:, None], SPECIAL[None, :])


@pytest.mark.parametrize("dtype", [np.int32, np.uint32])
def test_integer_arithmetic_at_the_edges(dtype):
    def function(x, y):
        binary = [lax.add, lax.sub, lax.mul, lax.div, lax.rem, lax.bitwise_and, lax.bitwise_or]
        binary += [lax.bitwise_xor, lax.shift_left, lax.shift_right_logical]
        binary += [lax.shift_right_arithmetic]
        unary = [~y, -y, abs(y), y.astype(np.float32), (y > 1) ^ ~(y > 5)]
        return [*(f(x, y) for f in binary), *unary, *comparisons(x, y)]

    assert_function_compiles(function, EDGES.astype(dtype)[:, None], EDGES.astype(dtype)[None, :])


@pytest.mark.parametrize("tiles", TILE_SETS)
def test_rearranging_and_reducing(tiles):
    def function(x):
        positive = x > 0
        return [
            *(x.T, x[1:3, 3:14], x[:, 16:], x[2], x[:, 5], lax.slice(x, (0, 0), x.shape, (2, 3))),
            *(
                x.reshape(19, 5),
                x[:4, :16].reshape(2, 32),
                x[::-1],
                x[:, ::-1],
                x[:, 0][:, None] * x,
            ),
            *(jnp.stack([x, x + 1]), jnp.stack([x[0], x[1]], 1), *jnp.unstack(x[:2])),
            *(jnp.concatenate([x, x]), jnp.concatenate([x, x], 1), *jnp.split(x, [3], 1)),
            jnp.concatenate([x[:, :16], x], 1),
            *(x.sum(0), x.sum(1), x.sum()[None], x.max(1), (x - 9).max()[None], (x + 9).min(1)),
            *(x.T.sum(1), x[:, :3].prod(1), positive[:, :3].any(1), positive[:, :2].all(1)),
            jnp.where(lax.broadcasted_iota(np.int32, x.shape, 1) < 7, x, 0),
            lax.select_n(positive.astype(np.int32) + (x > 1), x, x + 1, x + 2),
        ]

    with use_cpu(TILE_SETS[tiles]):
        assert_function_compiles(function, floats(5, 19))


def test_loops_conditionals_scratch_and_views():
    def kernel(x_ref, absent_ref, counts_ref, sums_ref, picked_ref, scratch_ref):
        assert absent_ref is None
        i, j = pl.program_id(0), pl.program_id(1)
        row_ref = x_ref.at[i]
        fixed = lax.fori_loop(0, 7, lambda k, s: s + row_ref[k], jnp.zeros(11), unroll=3)
        scratch_ref[...] = lax.fori_loop(j, counts_ref[i], lambda k, s: s * row_ref[k], fixed)

        @pl.when(i > j)
        def _():
            scratch_ref[pl.ds(1, 5, 2)] += row_ref[pl.ds(0, 5), j]
            jax.ref.addupdate(scratch_ref, pl.ds(j, 3), jnp.ones(3))

        sums_ref[i, j] = scratch_ref[...]
        picked_ref[i, j] = lax.switch(i - j, [jnp.sum, jnp.max, lambda s: s[0]], fixed)

    arrays = floats(4, 7, 11), None, np.int32([0, 2, 7, 3])
    shapes = results((4, 3, 11), (4, 3))
    assert_matches_interpreter(kernel, shapes, *arrays, grid=(4, 3), scratch_shapes=[(11,)])


def test_masks_cover_a_ragged_edge():
    def kernel(x_ref, y_ref, column_ref):
        start = pl.program_id(0) * 12
        part, inside = pl.ds(start, 12), start + jnp.arange(12) < 29
        zero = start * 0  # The interpreter's masked accesses need traced indices.
        x = triton.load(x_ref.at[zero, part], mask=inside, other=-1.0)
        triton.store(y_ref.at[part], x + x.min(), mask=inside)
        triton.store(column_ref.at[part, zero], x, mask=inside)
        triton.store(column_ref.at[part, zero + 1], -x, mask=inside)

    assert_matches_interpreter(kernel, results((29,), (29, 2)), abs(floats(1, 29)), grid=3)


def test_vmap_and_aliasing():
    def kernel(total_ref, x_ref, new_total_ref):
        new_total_ref[...] = total_ref[...] + 2 * x_ref[...]

    add = cpu_call(kernel, results((5,))[0], input_output_aliases={0: 0})
    total, x = floats(3, 5), floats(5, 4)
    got = jax.vmap(jax.vmap(add, (0, None)), (None, 1))(total, x)
    np.testing.assert_allclose(got, total[None] + 2 * x.T[:, None], rtol=1e-6)


@pytest.mark.parametrize(
    ("size", "function", "message"),
    [(8, jnp.arcsin, "'asin' has no lowering rule"), (10**5, jnp.sort, "'sort' has no")],
)
def test_an_error_points_at_the_line(size, function, message):
    def kernel(x_ref, y_ref):
        y_ref[...] = function(x_ref[...])

    line = kernel.__code__.co_firstlineno + 1
    with pytest.raises(KernelError, match=rf"test_lowering.py:{line}:.*{message}"):
        cpu_call(kernel, results((size,)))(floats(size))
