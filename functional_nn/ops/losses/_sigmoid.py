"""The loss of independent yes-or-no outputs, on logits."""

from fnn_kernels.blocks.precision import wide
from fnn_kernels.normalization import sigmoid_cross_entropy as kernels
from jax import Array
from jax.typing import ArrayLike

from functional_nn.ops.core._differentiable import differentiable
from functional_nn.ops.core._numerics import as_rows, sum_to_shape
from functional_nn.ops.losses._ranges import Weights, as_class_weights, as_pair, check_range
from functional_nn.ops.pointwise._activations import softplus


def sigmoid_cross_entropy(
    logits: ArrayLike, targets: ArrayLike, *, positive_weights: Weights = None
) -> Array:
    """The cross-entropy of ``p = sigmoid(logits)``, exact for logits of any size.

    It is ``-mean(w * t * log(p) + (1 - t) * log(1 - p))`` over the last axis. The gradient is
    ``dy * ((1 - t) * p - w * t * (1 - p)) / outputs``, so a confidently wrong output still learns.

    A target outside ``[0, 1]`` is an error, or gives a NaN loss and gradient if it is traced.

    Args:
        logits: ``[..., outputs]``. For a loss per element, add a last axis of length 1.
        targets: ``t``, of the same shape: booleans, 0 and 1, or probabilities.
        positive_weights: ``w``, ``[outputs]``, which scales the loss of positive targets.

    Returns:
        One loss per example, ``[...]``.

    Example:
        >>> sigmoid_cross_entropy(jnp.array([[100.0], [-jnp.inf]]), jnp.zeros((2, 1))).tolist()
        [100.0, 0.0]
    """
    op = "sigmoid_cross_entropy"
    logits, targets = as_pair(op, logits, targets, ("logits", "targets"))
    check_range(op, targets, "targets", 0, 1)
    weights = as_class_weights(op, positive_weights, logits, "positive_weights")
    return _sigmoid_cross_entropy(logits, targets, weights)


@differentiable
def _sigmoid_cross_entropy(logits: Array, targets: Array, weights: Array | None) -> Array:
    return kernels.loss(as_rows(logits), as_rows(targets), weights).reshape(logits.shape[:-1])


def _sigmoid_cross_entropy_fwd(*operands: Array) -> tuple[Array, tuple]:
    return _sigmoid_cross_entropy(*operands), operands


def _sigmoid_cross_entropy_bwd(operands: tuple, dy: Array) -> tuple[Array, Array, Array | None]:
    logits, targets, weights = operands
    dx = kernels.gradient(as_rows(logits), as_rows(targets), weights, dy.ravel())
    x, dx, dy = wide(logits), dx.reshape(logits.shape), wide(dy)[..., None] / logits.shape[-1]
    if weights is None:
        return dx, -dy * x, None
    dpositive = dy * softplus(-x)
    dtargets = dpositive * weights - dy * softplus(x)
    return dx, dtargets, sum_to_shape(dpositive * targets, weights.shape)


_sigmoid_cross_entropy.defvjp(_sigmoid_cross_entropy_fwd, _sigmoid_cross_entropy_bwd)
