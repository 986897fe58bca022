"""The backward pass of a fused bias and activation."""

from jax import Array

from fnn_kernels.blocks.formulas import channelwise
from fnn_kernels.pointwise.activations import ACTIVATIONS


def _bias_gradient(dy: Array) -> list[Array]:
    return [dy]


def _activation_gradient(dy: Array, kept: Array, *, activation: str) -> list[Array]:
    return [ACTIVATIONS[activation].backward(kept, dy)] * 2


# dy -> its sum over all but the last axis.
bias_gradient = channelwise("bias gradient", _bias_gradient, (0,), (None,), None)
# dy, and what the activation's `backward` takes -> the cotangent before it, and that one's sum.
activation_gradient = channelwise(
    "activation's gradient", _activation_gradient, (0, 0), (0, None), None
)
