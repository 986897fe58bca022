"""The norms at sizes that reach each of their kernels, against float64 and against PyTorch."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

from functional_nn import layers, ops
from tests.ops.records import normalization as references
from tests.support.guards import guarded_kernels
from tests.support.pallas import assert_same


def floats(*shape, seed=0):
    return np.random.default_rng([seed, *shape]).normal(size=shape).astype(np.float32)


def with_gradients(function, dy, *arrays):
    y, pull = jax.vjp(function, *arrays)
    return y, *pull(dy)


# The first runs an example at a time. The second is too large for that, and has narrow rows.
@pytest.mark.parametrize(("shape", "groups"), [((4, 35, 72), 9), ((1, 22000, 6), 2)])
def test_group_norm_with_a_residual_and_an_activation(shape, groups):
    x, residual, dy = (floats(*shape, seed=seed) for seed in range(3))
    arrays = x * 3 + 50, floats(shape[2]), floats(shape[2], seed=1), residual

    def norm(form, x, scale, bias, residual, **options):
        return form(x, scale, bias, groups=groups, activation="silu", residual=residual, **options)

    with guarded_kernels() as names:
        got = jax.jit(partial(with_gradients, partial(norm, ops.group_norm)))(dy, *arrays)
        jax.block_until_ready(got)
    assert ("group_norm" in names) == (shape[0] > 1)
    assert_same(got[0], np.float32(norm(references.group_norm, *map(np.float64, arrays))))
    plain = partial(with_gradients, partial(norm, ops.group_norm, implementation="xla"))
    with jax.enable_x64():
        wanted = jax.jit(plain)(*map(np.float64, (dy, *arrays)))
    assert_same(got, list(map(np.float32, wanted)))


@pytest.mark.parametrize("axis", [0, 1, (0, 2), None])
def test_long_means_stay_accurate(axis):
    x = np.full((300, 300, 3) if axis == (0, 2) else (10**5, 3, 2), 0.1, np.float32)
    np.testing.assert_allclose(ops.reduce_mean(x.swapaxes(0, axis == 1), axis=axis), 0.1, rtol=5e-6)


@pytest.mark.parametrize(
    ("ours", "theirs"),
    [
        (layers.LayerNorm, partial(nnx.LayerNorm, epsilon=1e-5)),
        (layers.RMSNorm, nnx.RMSNorm),
        (partial(layers.GroupNorm, groups=2), partial(nnx.GroupNorm, num_groups=2, epsilon=1e-5)),
        (layers.BatchNorm, nnx.BatchNorm),
    ],
)
def test_a_layer_takes_flax_s_dtypes(ours, theirs):
    x, options = floats(3, 2, 6), {"dtype": jnp.bfloat16, "param_dtype": jnp.float16}
    layer, peer = (make(6, **options, rngs=nnx.Rngs(0)) for make in (ours, theirs))
    assert layer.scale.dtype == jnp.float16
    assert_same(layer(x), peer(x), 2e-2)


@pytest.mark.peers
def test_group_norm_and_rms_norm_match_pytorch():
    import torch

    x, dy, scale = floats(5, 30, 48), floats(5, 30, 48, seed=1), floats(48)
    forms = {
        partial(ops.group_norm, groups=12): lambda x, w: torch.group_norm(x.mT, 12, w).mT,
        ops.rms_norm: lambda x, w: torch.rms_norm(x, (48,), w, 1e-6),
    }
    for ours, theirs in forms.items():
        inputs = [torch.tensor(each, requires_grad=True) for each in (x, scale)]
        y = theirs(*inputs)
        wanted = y.detach(), *torch.autograd.grad(y, inputs, torch.tensor(dy))
        assert_same(with_gradients(ours, dy, x, scale), [each.numpy() for each in wanted])
