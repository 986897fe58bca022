"""Every operator and model lowers for CUDA, with its gradient and without our CPU kernels.

Lowering needs no GPU, and says nothing of speed there.
"""

import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

from functional_nn import kann, models, ops
from tests.kann.reference_data import model_arrays, model_path
from tests.ops.table import families

FAMILIES = families()
IMAGES = jax.ShapeDtypeStruct((8, 16, 16, 3), np.float32)
TOKENS = jax.ShapeDtypeStruct((8, 16), np.int32)
BLOCK = {"features": 32, "heads": 2, "inner": 64, "depth": 1}
MODELS = {
    "MLP": (((16, 16, 3), 10), {"dropout": 0.1}, [IMAGES]),
    "CNN": (((16, 16, 3), 10), {"batch_norm": True}, [IMAGES]),
    "ResNet": ((3, 10), {"widths": (16, 32), "blocks": (1, 1)}, [IMAGES]),
    "SqueezeNet": (((16, 16, 3), 10), {"widths": (32,), "fires": 1}, [IMAGES]),
    "Autoencoder": (((16, 16, 3),), {}, [IMAGES]),
    "VAE": (((16, 16, 3),), {}, [IMAGES]),
    "CharacterRNN": ((50,), {"cell": "lstm"}, [TOKENS]),
    "TableEnsemble": ((2, 3), {"categories": [5]}, [jax.ShapeDtypeStruct((8, 3), np.float32)]),
    "TransformerBlock": ((16, 2, 32), {}, [jax.ShapeDtypeStruct((8, 16, 16), np.float32)]),
    "Decoder": ((50, 16), BLOCK, [TOKENS]),
    "TextEncoder": ((50,), BLOCK, [TOKENS]),
    "VisionTransformer": ((), BLOCK | {"image_size": 16, "patch": 4}, [IMAGES]),
    "TreeLSTM": ((50, 5), {}, [TOKENS] * 3),
    "GRUTranslator": ((50,), {}, [TOKENS] * 2),
    "Transformer": ((50,), {"encoder_depth": 1, "decoder_depth": 1}, [TOKENS] * 2),
}


def is_float(x):
    return jnp.issubdtype(x.dtype, jnp.floating)


def cpu_calls(function, *args, platform="cuda"):
    """The custom calls that only a CPU has, in the program and in its gradient."""

    def with_gradient(leaves):
        def total(floats):
            merged = [floats.get(index, leaf) for index, leaf in enumerate(leaves)]
            outputs = jax.tree.leaves(function(*structure.unflatten(merged)))
            return sum((y.sum(dtype=float) for y in outputs if is_float(y)), 0.0), outputs

        return jax.grad(total, has_aux=True)({i: x for i, x in enumerate(leaves) if is_float(x)})

    leaves, structure = jax.tree.flatten(args)
    text = jax.jit(with_gradient).trace(leaves).lower(lowering_platforms=(platform,)).as_text()
    return set(re.findall(r"custom_call @((?:fnn|lapack|xla_ffi_python_cpu)\w*)", text))


def test_the_check_sees_a_kernel():
    x, kernel = np.ones((8, 16, 16, 16), np.float32), np.ones((3, 3, 16, 16), np.float32)
    assert cpu_calls(ops.conv2d, x, kernel, platform="cpu")
    assert not cpu_calls(ops.conv2d, x, kernel)


@pytest.mark.parametrize("family", FAMILIES)
def test_operators(family):
    cases, rng = FAMILIES[family], np.random.default_rng(0)

    def call_all(operands):
        return [c.samples[0].call(c.op, each) for c, each in zip(cases, operands, strict=True)]

    assert not cpu_calls(call_all, [case.samples[0].operands(rng) for case in cases])


def test_every_model_is_listed():
    assert set(MODELS) == {name for name in models.__all__ if name[0].isupper()} - {"Stationary"}


@pytest.mark.parametrize("name", MODELS)
def test_models(name):
    sizes, options, inputs = MODELS[name]
    model = nnx.eval_shape(lambda: getattr(models, name)(*sizes, **options, rngs=nnx.Rngs(0)))
    assert not cpu_calls(lambda model, *inputs: model(*inputs), model, *inputs)


def test_a_kann_network():
    model, arrays = kann.load(model_path("conv2d_max2d")), model_arrays("conv2d_max2d")
    assert not cpu_calls(kann.Network.cost, model, arrays["x"], arrays["y"])
