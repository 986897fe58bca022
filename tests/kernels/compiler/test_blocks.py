"""Block-level Pallas, as people write it for GPUs and TPUs, against Pallas's own interpreter."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from fnn_kernels.compiler import KernelError, cpu_call, current_cpu, interpreted, use_cpu
from fnn_kernels.compiler.tiling.grids import plan_call
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu, triton

from tests.support.guards import guarded_kernels
from tests.support.pallas import assert_matches_interpreter, assert_same, compiled


def floats(*shape, seed=0):
    return np.random.default_rng([seed, *shape]).normal(size=shape).astype(np.float32)


def like(*shape, dtype=np.float32):
    return jax.ShapeDtypeStruct(shape, dtype)


def jax_kernel(name):
    return pytest.importorskip(f"jax.experimental.pallas.ops.gpu.{name}", reason="JAX dropped it")


def with_gradients(function):
    def run(*arrays):
        y, pull = jax.vjp(function, *arrays)
        return y, pull(y * y)

    return run


def parallel_steps(function, *arrays):
    """The sizes of the grid's axes that run in parallel."""
    (call,) = jax.make_jaxpr(function)(*arrays).eqns
    types = ([(x.aval.shape, x.aval.dtype) for x in side] for side in (call.invars, call.outvars))
    plan = plan_call(call.params["jaxpr"], call.params["grid_mapping"], *types)
    return [counter.high + 1 for counter in plan.grid]


@pytest.mark.parametrize(("width", "dtype"), [(200, np.float32), (33, jnp.bfloat16)])
def test_jax_s_softmax(width, dtype):
    tolerance = 2e-5 if dtype is np.float32 else 1e-2
    assert_matches_interpreter(
        jax_kernel("softmax").softmax, floats(2, 3, width).astype(dtype), tolerance=tolerance
    )


@pytest.mark.parametrize("name", ["layer_norm", "rms_norm"])
def test_jax_s_norms_and_their_gradients(name):
    norm = getattr(jax_kernel(name), name)
    assert_matches_interpreter(
        with_gradients(norm), floats(2, 9, 150), floats(150), floats(150, seed=1)
    )


@pytest.mark.parametrize(
    ("causal", "depth"), [(True, 24), pytest.param(False, 64, marks=pytest.mark.slow)]
)
def test_jax_s_attention_and_its_gradients(causal, depth):
    attention = jax_kernel("attention")
    sizes = attention.BlockSizes(32, 32, 16, 16, 16, 16)
    segments = np.int32([[0] * 40 + [1] * 24])
    attend = partial(
        attention.mha, segment_ids=segments, sm_scale=0.2, causal=causal, block_sizes=sizes
    )
    assert_matches_interpreter(
        with_gradients(attend), *(floats(1, 64, 2, depth, seed=i) for i in range(3))
    )


def matmul(a, b):
    def kernel(a_ref, b_ref, c_ref, total_ref):
        @pl.when(pl.program_id(2) == 0)
        def _():
            total_ref[...] = jnp.zeros_like(total_ref)

        total_ref[...] += jnp.dot(a_ref[...], b_ref[...], preferred_element_type=np.float32)

        @pl.when(pl.program_id(2) == pl.num_programs(2) - 1)
        def _():
            c_ref[...] = jnp.maximum(total_ref[...], 0).astype(c_ref.dtype)

    return pl.pallas_call(
        kernel,
        like(len(a), b.shape[1], dtype=a.dtype),
        grid=(pl.cdiv(len(a), 32), pl.cdiv(b.shape[1], 128), len(b) // 16),
        in_specs=[
            pl.BlockSpec((32, 16), lambda i, j, k: (i, k)),
            pl.BlockSpec((16, 128), lambda i, j, k: (k, j)),
        ],
        out_specs=pl.BlockSpec((32, 128), lambda i, j, k: (i, j)),
        scratch_shapes=[tpu.VMEM((32, 128), np.float32)],
    )(a, b)


@pytest.mark.parametrize(("dtype", "tolerance"), [(np.float32, 2e-5), (jnp.bfloat16, 1e-2)])
def test_a_product_with_ragged_blocks_and_scratch(dtype, tolerance):
    a, b = floats(70, 64).astype(dtype), floats(64, 131).astype(dtype)
    assert_matches_interpreter(matmul, a, b, tolerance=tolerance)
    assert parallel_steps(matmul, a, b) == [3, 2]


def test_a_product_of_padded_blocks_keeps_its_nans():
    def kernel(a_ref, b_ref, c_ref):
        b = triton.load(b_ref, mask=jnp.arange(32)[None] < 20, other=0.0)
        c_ref[...] = a_ref[...] @ b

    a = floats(9, 17)
    a[4, 3] = np.inf
    call = pl.pallas_call(kernel, like(9, 32), in_specs=[pl.BlockSpec(), pl.BlockSpec((17, 32))])
    assert_matches_interpreter(call, a, floats(17, 20))


def test_scalar_integers_wrap():
    def kernel(x_ref, y_ref):
        x = x_ref[0]
        y_ref[0] = (x + 1 > x).astype(np.int32) + 2 * (x * 2 // 2 == x)

    call = pl.pallas_call(kernel, like(1, dtype=np.int32))
    assert_same(compiled(call)(np.int32([2**31 - 1])), np.int32([0]))


def test_an_axis_that_revisits_a_block_runs_in_order():
    def kernel(x_ref, y_ref):
        y_ref[...] = jnp.where(pl.program_id(0) == 0, 0, y_ref[...]) / 2 + x_ref[...]

    def decay(x, call=pl.pallas_call):
        blocks = [pl.BlockSpec((None, 300), lambda i, j: (i, j))]
        return call(
            kernel,
            like(850),
            grid=(5, 3),
            in_specs=blocks,
            out_specs=pl.BlockSpec((300,), lambda i, j: (j,)),
        )(x)

    x = floats(5, 850)
    assert_matches_interpreter(decay, x)
    assert parallel_steps(decay, x) == [3]
    with interpreted():
        wanted = decay(x, cpu_call)
    assert_same(decay(x, cpu_call), wanted)


def test_state_in_the_scratch_keeps_the_steps_in_order():
    def kernel(x_ref, y_ref, carry_ref):
        @pl.when(pl.program_id(1) == 0)
        def _():
            carry_ref[...] = jnp.zeros(1)

        y_ref[...] = sums = jnp.cumsum(x_ref[...]) + carry_ref[...]
        carry_ref[...] = sums[-1:]

    block = pl.BlockSpec((None, 20), lambda i, j: (i, j))
    running = pl.pallas_call(
        kernel,
        like(3, 80),
        grid=(3, 4),
        in_specs=[block],
        out_specs=block,
        scratch_shapes=[tpu.VMEM((1,), np.float32)],
    )
    assert_matches_interpreter(running, floats(3, 80))
    assert parallel_steps(running, floats(3, 80)) == [3]


@pytest.mark.parametrize(("stride", "steps"), [(8, [4]), (7, [])])
def test_steps_that_index_for_themselves_are_parallel_unless_they_overlap(stride, steps):
    def kernel(_, y_ref):
        y_ref[pl.program_id(0) * stride + jnp.arange(8)] = jnp.full(8, pl.program_id(0), np.float32)

    call = pl.pallas_call(kernel, like(32), grid=4, input_output_aliases={0: 0})
    assert_matches_interpreter(call, floats(32))
    assert parallel_steps(call, floats(32)) == steps


def test_atomic_sums_across_steps():
    def kernel(x_ref, _, total_ref):
        triton.atomic_add(total_ref, (slice(None),), x_ref[pl.program_id(0)])

    call = pl.pallas_call(kernel, like(40), grid=8, input_output_aliases={1: 0})
    assert_matches_interpreter(call, floats(8, 40), floats(40))
    assert parallel_steps(call, floats(8, 40), floats(40)) == []


def test_an_aliased_input_keeps_its_values():
    def kernel(x_ref, y_ref):
        y_ref[pl.program_id(0)] = x_ref[3 - pl.program_id(0)]

    flip = pl.pallas_call(kernel, like(4, 50), grid=4, input_output_aliases={0: 0})
    x = floats(4, 50)
    assert_same(jax.jit(compiled(lambda x: flip(x * 2)))(x), x[::-1] * 2)


def test_indices_from_memory():
    def kernel(order_ref, table_ref, ids_ref, x_ref, y_ref):
        rows = table_ref[ids_ref[...][:, None], jnp.arange(40)[None]]
        y_ref[...] = rows + x_ref[...] + table_ref[order_ref[0], ids_ref[...]][:, None]

    whole = pl.BlockSpec((9, 40), lambda i, order: (0, 0))
    spec = tpu.PrefetchScalarGridSpec(
        num_scalar_prefetch=1,
        grid=(3,),
        in_specs=[
            whole,
            pl.BlockSpec((5,), lambda i, order: (i,)),
            pl.BlockSpec((5, 40), lambda i, order: (order[i], 0)),
        ],
        out_specs=pl.BlockSpec((5, 40), lambda i, order: (i, 0)),
    )
    ids = np.arange(15, dtype=np.int32) * 7 % 9 - 1
    call = pl.pallas_call(kernel, like(15, 40), grid_spec=spec)
    assert_matches_interpreter(call, np.int32([2, 0, 1]), floats(9, 40), ids, floats(15, 40))


def test_an_index_outside_the_array_touches_nothing():
    def kernel(starts_ref, x_ref, _, y_ref):
        part = pl.ds(starts_ref[pl.program_id(0)], 40)
        y_ref[part] = x_ref[part] + x_ref[starts_ref[...]].sum()

    starts, x = np.int32([-(2**31), 2**31 - 9, 70, -1000, 10**6]), floats(100)
    call = pl.pallas_call(kernel, like(100), grid=5, input_output_aliases={2: 0})
    with guarded_kernels(fence=True):
        (y,) = compiled(call)(starts, x, np.zeros(100, np.float32))
    assert_same(y, np.where(np.arange(100) >= 70, x + x[70], np.float32(0)))


def test_an_index_that_was_just_written_is_checked():
    def kernel(index_ref, _, y_ref, held_ref):
        held_ref[0] = 0
        y_ref[held_ref[0]] = 1.0
        held_ref[0] = index_ref[0]
        y_ref[held_ref[0]] = 2.0

    scratch = [tpu.SMEM((1,), np.int32)]
    call = pl.pallas_call(kernel, like(3), scratch_shapes=scratch, input_output_aliases={1: 0})
    with guarded_kernels():
        (y,) = compiled(call)(np.int32([7]), np.zeros(3, np.float32))
    assert y.tolist() == [1, 0, 0]


def with_loops(x):
    def halve(carry):
        x, y, count = carry
        return y / 2, x.T + count, count + 1

    x, y, count = lax.while_loop(lambda c: c[2] < 3 + (c[0][0, 0] > 9), halve, (x, -x, 0))
    x = lax.fori_loop(1, count, lambda i, x: x * i - x.mean(0), x)
    return lax.switch(count - 2, [jnp.negative, lambda x: x @ y / 9, jnp.abs], x)


def with_scratch(x):
    def body(ref):
        ref[...] = x
        before = ref[...]
        ref[1:] = ref[:-1]
        triton.store(ref, -before, mask=before > 0)
        return ref[...] + before

    return pl.run_scoped(body, tpu.VMEM(x.shape, x.dtype))


FUNCTIONS = {
    "loops": with_loops,
    "scratch": with_scratch,
    "reshapes": lambda x: x.reshape(4, 9, 36).transpose(2, 0, 1).reshape(18, 72)[::2, 3:].max(1),
    "joins": lambda x: jnp.pad(
        jnp.concatenate([x[::-1], jnp.stack([x[0], x[:, 1]])]), ((1, 0), (2, 3))
    ),
    "dynamic slices": lambda x: lax.dynamic_update_slice(
        x, lax.dynamic_slice(x, (x.argmax() % 50, 3), (5, 20)), (x[0].argmin(), 40)
    ),
    "batched products": lambda x: (
        jnp.einsum("bik,bjk->jbi", x.reshape(3, 12, 36), x.reshape(3, 12, 36) + 1) @ x[0, :12]
    ),
    "long sums": lambda x: (
        (x.reshape(648, 2).T @ x.reshape(648, 2)).sum(0) + x.reshape(648, 2).sum(0)
    ),
    "integers": lambda x: (
        ((x * 40).astype(np.int8) + jnp.int8(100)).astype(np.int32) * 2**27 // 3 + (x > 0).any(0)
    ),
    "updates": lambda x: jnp.tile(x.at[x[0].argmax() + 9].set(1).at[:, 2:5].add(x[:, :3]), (2, 1)),
    "more updates": lambda x: x.at[3].min(x[4]).at[:, 5].max(0.5).at[1:9].subtract(x[:8]),
    "empty parts": lambda x: jnp.concatenate([jnp.roll(x, 36, 0), x[:, 36:]], 1),
    "large unsigned indices": lambda x: (
        jnp.take(x, far := (x[0] > 0) * np.uint32(2**31 + 5), 0, mode="clip")
        + lax.dynamic_slice(x[1], [far.max()], [1])
    ),
    "a row that a product repeats": lambda x: (
        (jnp.exp(jnp.broadcast_to(x[0], (64, 36))) @ x).max(0) + jnp.exp(x[0]) * x
    ),
    "scans": lambda x: lax.scan(lambda c, row: (c + row, c * row), x[0], x, reverse=True)[1],
    "gathers": lambda x: (
        jnp.take_along_axis(x, (x[:, :3] * 20).astype(np.int32), 1) + x[x.argmax(0), :3]
    ),
}


@pytest.mark.parametrize("name", FUNCTIONS)
def test_operations_on_blocks(name):
    x = floats(36, 36)
    result = jax.eval_shape(FUNCTIONS[name], x) if name != "scratch" else like(36, 36)

    def kernel(x_ref, y_ref):
        y_ref[...] = FUNCTIONS[name](x_ref[...])

    assert_matches_interpreter(pl.pallas_call(kernel, result), x)


def test_cpu_call_takes_values_of_any_size():
    def kernel(x_ref, y_ref):
        row = x_ref[pl.program_id(0)]
        y_ref[pl.program_id(0)] = row - row.mean()

    x = floats(3, 10**5)
    with use_cpu(current_cpu()._replace(cores=3)):
        y = cpu_call(kernel, like(*x.shape), grid=3)(x)
    assert_same(y, x - x.mean(1, keepdims=True))


def sorts(x_ref, y_ref):
    y_ref[...] = jnp.sort(x_ref[...])


def takes_a_remainder(x_ref, y_ref):
    y_ref[...] = lax.rem(x_ref[...], 2.0)


def writes_to_its_input(x_ref, y_ref):
    x_ref[0] = 1.0


def goes_complex(x_ref, y_ref):
    y_ref[...] = (x_ref[...] * 1j).imag


@pytest.mark.parametrize("kernel", [sorts, takes_a_remainder, writes_to_its_input, goes_complex])
def test_what_cannot_be_compiled_is_refused_with_its_line(kernel):
    with pytest.raises(KernelError, match=rf"test_blocks.py:{kernel.__code__.co_firstlineno + 1}:"):
        compiled(pl.pallas_call(kernel, like(500)))(floats(500))
