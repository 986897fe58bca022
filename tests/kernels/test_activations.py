"""The table of activations, in a kernel and on XLA, against float64."""

import jax
import numpy as np
import pytest
from fnn_kernels.pointwise.activations import ACTIVATIONS

from functional_nn.ops.pointwise._named_activations import activation_function
from tests.ops.records.activations import UNARY, gelu
from tests.support.elementwise import in_a_kernel

EXACT = {op.__name__: reference for op, reference in UNARY.items()}
EXACT |= {None: lambda x: x, "gelu_tanh": lambda x: gelu(x, approximate=True)}
POINTS = np.linspace(-20, 20, 2**14, dtype=np.float32)


@pytest.mark.parametrize("name", ACTIVATIONS)
def test_values_slopes_and_limits(name):
    exact, far = EXACT[name], POINTS.astype(np.float64)
    slope = (exact(far + 1e-6) - exact(far - 1e-6)) / 2e-6
    x = np.r_[POINTS, np.float32([-np.inf, np.inf, np.nan])]
    both = ACTIVATIONS[name].value_and_slope
    public = jax.jit(lambda x: jax.jvp(activation_function("test", name), (x,), (x**0,)))
    with np.errstate(over="ignore"):
        ends = np.array([-1e60, 1e60])
        limits = exact(ends).astype(np.float32)
        end_slopes = (exact(2 * ends) - exact(ends)) / ends
    for y, dy in (in_a_kernel(both, x), jax.jit(both)(x), public(x)):
        np.testing.assert_allclose(y, np.r_[exact(far), limits, np.nan], rtol=1e-6, atol=3e-7)
        np.testing.assert_allclose(dy[:-1], np.r_[slope, end_slopes], rtol=1e-6, atol=1e-6)
