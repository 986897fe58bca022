"""Seeded random programs on blocks, against the interpreter and inside guard zones."""

import random

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from fnn_kernels.compiler import TILE_SETS, fuse, use_cpu
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu, triton

from tests.support.guards import guarded_kernels
from tests.support.pallas import assert_matches_interpreter, assert_same

SIZES = (1, 2, 3, 7, 8, 15, 16, 17, 24, 33, 64, 65, 97, 130)


def seeds(quick):
    return [pytest.param(seed, marks=[pytest.mark.slow] * (seed >= quick)) for seed in range(40)]


def draw_formula(rng, values):
    """A new value of the same shape. It is continuous in the others, and of about their size."""
    x, y, axis = rng.choice(values[-2:]), rng.choice(values), rng.choice([0, 1, 1])
    rows, columns = (lax.broadcasted_iota(np.int32, x.shape, each) for each in (0, 1))
    return rng.choice(
        [
            lambda: jnp.tanh(x * y + 0.5),
            lambda: jnp.maximum(x, y) - jnp.exp(-x * x),
            lambda: jnp.where(rows * rng.randint(-2, 2) + columns < rng.randint(0, 40), x, y),
            lambda: jnp.where(columns % 3 == 0, x, -y),
            lambda: x - y.mean(axis, keepdims=True),
            lambda: y - jnp.tanh(x).max(axis, keepdims=True),
            lambda: jax.nn.softmax(x, axis) + y,
            lambda: x * lax.rsqrt(1 + jnp.square(y).mean(rng.choice([axis, None]), keepdims=True)),
            lambda: jnp.flip(x, axis) - y[:, :1],
            lambda: jnp.roll(x, rng.randint(1, 5), axis),
            lambda: x.T.reshape(x.shape) + y[-1],
        ]
    )()


def draw_program(rng, values, refs, step, depth):
    """Adds values, and changes the refs, by a few random steps."""
    height, width = values[0].shape

    def nested(*carried):
        return draw_program(rng, [*values, *carried], refs, step, depth - 1)

    def store(x, y, ref):
        ref[...] = x

    def add(x, y, ref):
        ref[...] += x

    def shift(x, y, ref):
        size = rng.randint(1, width)
        source, target = (pl.ds(rng.randint(0, width - size), size) for _ in range(2))
        ref[:, target] = ref[:, source] + x[:, :size]

    def store_some(x, y, ref):
        triton.store(
            ref, x, mask=(jnp.arange(width) < rng.randint(0, width))[None] & (values[0] < 1)
        )

    def load_some(x, y, ref):
        return triton.load(ref, mask=jnp.arange(height)[:, None] >= step[0], other=0.5)

    def multiply(x, y, ref):
        return (
            jnp.tanh(x @ y.T / width) @ ref[...] / height
            if rng.random() < 0.5
            else x @ (y.T @ x) / x.size
        )

    def repeat(x, y, ref):
        count = rng.choice([2, 3, step[0] + step[1]])
        return sum(lax.fori_loop(0, count, lambda i, c: (c[1], jnp.tanh(nested(*c) + i)), (x, y)))

    def branch(x, y, ref):
        return lax.cond(rng.choice(step) == 1, nested, lambda x: nested(-x), x)

    steps = [store, add, shift, store_some, load_some, multiply, lambda x, y, ref: ref[...]]
    steps += [lambda *_: draw_formula(rng, values)] * 5 + [repeat, branch] * (depth > 0)
    for _ in range(rng.randint(2, 4 + 3 * depth)):
        new = rng.choice(steps)(rng.choice(values[-2:]), rng.choice(values), rng.choice(refs))
        values += [] if new is None else [new]
    return values[-1] + rng.choice(values) + rng.choice(refs)[...]


@pytest.mark.parametrize("seed", seeds(quick=4))
def test_a_random_kernel(seed):
    sizes = random.Random(seed)
    block = sizes.choice(SIZES[:-2]), sizes.choice(SIZES)
    shape = tuple(size * 2 - sizes.choice([0, size // 2]) for size in block)
    carries = sizes.random() < 0.3

    def kernel(x_ref, y_ref, first_ref, second_ref):
        inside = [
            pl.program_id(axis) * block[axis] + lax.broadcasted_iota(np.int32, block, axis)
            < shape[axis]
            for axis in (0, 1)
        ]
        x = jnp.where(inside[0] & inside[1], x_ref[...], 0)
        first_ref[...] = x * 2

        @pl.when(pl.program_id(1) == 0 if carries else True)
        def _():
            second_ref[...] = jnp.ones(block)

        refs, step = [first_ref, second_ref], [pl.program_id(0), pl.program_id(1)]
        y_ref[...] = draw_program(random.Random(seed), [x], refs, step, depth=1)

    spec, x = (
        pl.BlockSpec(block, lambda i, j: (i, j)),
        np.random.default_rng(seed).normal(size=shape),
    )
    call = pl.pallas_call(
        kernel,
        jax.ShapeDtypeStruct(shape, np.float32),
        grid=(2, 2),
        in_specs=[spec],
        out_specs=spec,
        scratch_shapes=[tpu.VMEM(block, np.float32)] * 2,
    )
    jaxpr = jax.make_jaxpr(call)(x.astype(np.float32))  # Traced once, as tracing draws.
    with use_cpu(sizes.choice(list(TILE_SETS.values()))):
        assert_matches_interpreter(
            jax.extend.core.jaxpr_as_fun(jaxpr), np.float32(x), tolerance=2e-4
        )


@pytest.mark.parametrize("seed", seeds(quick=4))
def test_a_random_fused_function(seed):
    sizes = random.Random(seed)
    shape = sizes.choice([1, 5, 64, 211, 1000]), sizes.choice([*SIZES, 1001])

    def function(x, row, column):
        rng, values = random.Random(seed), [x * row, x + column]
        for _ in range(rng.randint(1, 4)):
            values.append(draw_formula(rng, values))
        totals = [
            (rng.choice(values) + 1).sum(rng.choice([0, 0, 1, None]))
            for _ in range(rng.randint(0, 2))
        ]
        return values[-1], totals

    draw = np.random.default_rng(seed).standard_normal
    arrays = [draw(each, np.float32) for each in (shape, shape[1:], (shape[0], 1))]
    with use_cpu(sizes.choice(list(TILE_SETS.values()))), guarded_kernels(fence=True):
        got = fuse(function)(*arrays)
    assert_same(got, jax.jit(function)(*arrays), 2e-4)
