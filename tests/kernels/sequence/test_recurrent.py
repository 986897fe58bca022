"""The recurrent kernels' 16-bit products, against the definition in float64."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from fnn_kernels.compiler import current_cpu, use_cpu

from functional_nn import ops
from tests.ops.table import run_once
from tests.support.oracles import relative_error


@pytest.mark.parametrize(
    ("op", "gates", "hidden", "dtype"),
    [(ops.lstm, 4, 37, np.float32), (ops.gru, 3, 35, jnp.bfloat16)],
)
def test_bfloat16_products(op, gates, hidden, dtype):
    rng, width = np.random.default_rng(0), gates * hidden
    shapes = (7, 5, hidden), (7, 5, 3), (3, width), (hidden, width), (width,)
    arrays = [rng.normal(0, 0.2, shape).astype(dtype) for shape in shapes]
    lengths = rng.integers(6, size=7)

    def results(arrays, **options):
        def program(dy, *arrays):
            y, pullback = jax.vjp(lambda *xs: op(*xs, lengths=lengths, **options)[0], *arrays)
            return y, *pullback(dy)

        return jax.device_get(run_once(program, *arrays))

    with use_cpu(current_cpu()._replace(sixteen_bits="bfloat16")):
        got = results(arrays, precision="bfloat16", implementation="pallas")
    with jax.enable_x64():
        want = results(list(map(np.float64, arrays)), implementation="xla")
    assert {x.dtype for x in got} == {np.dtype(dtype)}
    errors = list(map(relative_error, got, want))
    assert min(errors) > 1e-4 and max(errors) < 6e-3
