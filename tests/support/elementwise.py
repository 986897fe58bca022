"""Runs a formula inside a compiled kernel."""

import jax
import numpy as np
from fnn_kernels.compiler import cpu_call
from jax.experimental import pallas as pl


def in_a_kernel(function, *arrays):
    """``function`` of vectors of one length, as a list of its results."""
    rows = [np.resize(np.float32(x), (-(-len(x) // 16), 16)) for x in arrays]
    types = jax.tree.leaves(jax.eval_shape(function, *rows))

    def kernel(*refs):
        row = pl.program_id(0)
        results = jax.tree.leaves(function(*(ref[row] for ref in refs[: len(rows)])))
        for ref, y in zip(refs[len(rows) :], results, strict=True):
            ref[row] = y

    results = cpu_call(kernel, types, grid=len(rows[0]))(*rows)
    return [np.asarray(y).ravel()[: len(arrays[0])] for y in results]
