"""Runs a function's ``pallas_call`` equations compiled, or on the interpreter."""

import jax
import numpy as np
from fnn_kernels.compiler import compile_pallas_call
from fnn_kernels.compiler.tiling.equations import flatten

from tests.support.guards import guarded_kernels


def with_kernels(function, run):
    """``function``, with ``run(equation, operands)`` in the place of each ``pallas_call``."""

    def evaluate(*arrays):
        flat = flatten(jax.make_jaxpr(function)(*arrays))
        values = dict(zip(flat.inputs, arrays, strict=True)) | flat.constants
        for each in flat.equations:
            operands = [values.get(x, x.literal) for x in each.operands]
            if each.name == "pallas_call":
                results = run(each, operands)
            else:
                results = jax.tree.leaves(each.primitive.bind(*operands, **each.params))
            values.update(zip(each.results, results, strict=True))
        return [values.get(y, y.literal) for y in flat.outputs]

    return evaluate


def compiled(function):
    return with_kernels(function, lambda call, xs: compile_pallas_call(*xs, **call.params))


def on_interpreter(function):
    def run(call, operands):
        return call.primitive.bind(*operands, **call.params | {"interpret": True})

    options = {"xla_backend_optimization_level": 0}
    return jax.jit(with_kernels(function, run), compiler_options=options)


def assert_same(got, wanted, tolerance=2e-5):
    """Arrays of the same types, whose errors are small beside the largest of each."""
    for mine, theirs in zip(jax.tree.leaves(got), jax.tree.leaves(wanted), strict=True):
        assert (mine.shape, mine.dtype) == (theirs.shape, theirs.dtype)
        mine, theirs = np.float64(mine), np.float64(theirs)
        scale = np.abs(theirs[np.isfinite(theirs)]).max(initial=0)
        np.testing.assert_allclose(mine, theirs, rtol=0, atol=tolerance * scale)


def assert_matches_interpreter(function, *arrays, tolerance=2e-5):
    """Compiled, inside guard zones and with its steps in reverse, it gives the same results."""
    with guarded_kernels(fence=True) as names:
        got = compiled(function)(*arrays)
    assert names
    assert_same(got, on_interpreter(function)(*arrays), tolerance)
