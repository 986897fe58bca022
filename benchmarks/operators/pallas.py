"""Pallas kernels written for GPUs and TPUs, compiled by ``accelerate``, beside our own operators.

python -m benchmarks.operators.pallas [softmax layer_norm rms_norm attention matmul] [--interpreter]

The first four are JAX's own, imported unchanged. Each is first checked against our operator.
"""

import argparse
from functools import partial

import jax
import jax.numpy as jnp
from jax.experimental import pallas as pl
from jax.experimental.pallas.ops.gpu import attention, layer_norm, rms_norm, softmax

from benchmarks.operators.problem import normal
from benchmarks.timing import race, relative_error
from functional_nn import accelerate, ops

ROWS = (4, 256, 768), (8, 512, 128), (2, 150, 2000)
HEADS = (4, 256, 8, 64), (1, 1024, 4, 64), (8, 128, 4, 32)
PRODUCTS = (1024, 1024, 1024), (1000, 512, 1500)


def matmul(a, b, interpret=False, block=128):
    def kernel(a_ref, b_ref, c_ref):
        @pl.when(pl.program_id(2) == 0)
        def _():
            c_ref[...] = jnp.zeros_like(c_ref)

        c_ref[...] += a_ref[...] @ b_ref[...]

    (rows, depth), columns = a.shape, b.shape[1]
    return pl.pallas_call(
        kernel,
        jax.ShapeDtypeStruct((rows, columns), a.dtype),
        grid=(pl.cdiv(rows, block), pl.cdiv(columns, block), depth // block),
        in_specs=[
            pl.BlockSpec((block, block), lambda i, j, k: (i, k)),
            pl.BlockSpec((block, block), lambda i, j, k: (k, j)),
        ],
        out_specs=pl.BlockSpec((block, block), lambda i, j, k: (i, j)),
        interpret=interpret,
    )(a, b)


def cases():
    """Each one's name, Pallas kernel, operator and operands' shapes, and whether it has a rule."""
    for shape in ROWS:
        yield "softmax", softmax.softmax, ops.softmax, [shape], False
    for shape in ROWS:
        shapes = [shape, shape[-1:], shape[-1:]]
        yield "layer_norm", layer_norm.layer_norm, ops.layer_norm, shapes, True
    for shape in ROWS:
        # JAX's has a bias, which we leave out, so our operator does a little less.
        def theirs(x, scale, **options):
            return rms_norm.rms_norm(x, scale, jnp.zeros_like(scale), **options)

        yield "rms_norm", theirs, partial(ops.rms_norm, eps=1e-5), [shape, shape[-1:]], True
    for shape, causal in [(shape, causal) for shape in HEADS for causal in (False, True)]:
        theirs = partial(attention.mha, segment_ids=None, sm_scale=shape[-1] ** -0.5, causal=causal)
        ours = partial(ops.dot_product_attention, causal=causal)
        yield "attention" + ", causal" * causal, theirs, ours, [shape] * 3, True
    for rows, depth, columns in PRODUCTS:
        yield "matmul", matmul, ops.dense, [(rows, depth), (depth, columns)], False


def with_gradients(function):
    def run(dy, *arrays):
        y, pull = jax.vjp(function, *arrays)
        return y, *pull(dy)

    return run


def report(name, forms, arrays):
    calls = {key: partial(jax.jit(form), *arrays) for key, form in forms.items()}
    wanted = jax.tree.leaves(calls["ours"]())
    for key, call in calls.items():
        error = max(map(relative_error, jax.tree.leaves(call()), wanted))
        assert error < 1e-5, f"{name}: {key} differs by {error:.1e}"
    waited = {key: lambda call=call: jax.block_until_ready(call()) for key, call in calls.items()}
    ms = race(waited, rounds=3, seconds=0.02, settle=0)
    times = " | ".join(f"{each:.3g}" for each in ms.values())
    print(f"| {name} | {times} | {ms['compiled'] / ms['ours']:.2f} |", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*")
    parser.add_argument("--interpreter", action="store_true", help="time the interpreter too")
    arguments = parser.parse_args()
    columns = ["Kernel", "Size", "Our operator, ms", "Compiled"]
    columns += [*["Interpreter"] * arguments.interpreter, "Compiled / ours"]
    print(f"| {' | '.join(columns)} |\n{'| --- ' * len(columns)}|")
    for name, theirs, ours, shapes, has_rule in cases():
        if arguments.names and name.split(",")[0] not in arguments.names:
            continue
        arrays = jax.device_put([normal(*shape) for shape in shapes])
        size = " x ".join(map(str, shapes[0]))
        size += f" x {shapes[1][1]}" if name == "matmul" else ""
        forms = {"ours": ours, "compiled": accelerate(theirs)}
        if arguments.interpreter:
            forms["interpreter"] = partial(theirs, interpret=True)
        report(f"{name} | {size}", forms, arrays)
        if has_rule:
            forms = {key: with_gradients(form) for key, form in forms.items()}
            report(f"{name}, with gradients | {size}", forms, [jnp.flip(arrays[0]), *arrays])


if __name__ == "__main__":
    main()
