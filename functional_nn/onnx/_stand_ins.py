"""Our operators as the ONNX operators that runtimes have fast kernels for.

Spelt out in primitives, a layer norm, a GELU or an LSTM would take many passes over memory. Each
stand-in has those of its operator's arguments that it covers. Any other call is spelt out.
"""

import inspect
import math
from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.extend.core import Primitive

from functional_nn.ops.pointwise._named_activations import activation_function

node_p = Primitive("onnx_node")
node_p.multiple_results = True
node_p.def_abstract_eval(lambda *_, types, **__: types)

_ACTIVATIONS: dict[str | None, tuple[str, dict[str, Any]]] = {
    "gelu": ("Gelu", {}),
    "gelu_tanh": ("Gelu", {"approximate": "tanh"}),
    "hard_swish": ("HardSwish", {}),
    "elu": ("Elu", {}),
    "leaky_relu": ("LeakyRelu", {}),
    "softplus": ("Softplus", {}),
}
# For each of ONNX's gates, its place among ours.
_GATES = {"RNN": [0], "GRU": [1, 0, 2], "LSTM": [1, 3, 0, 2]}
_HIDDEN = -1e30  # Added to a score that may not be seen.


def stand_in(name: str, *args: Any, **options: Any) -> Any:
    """What replaces a call to the operator ``name``, or None."""
    # An exported model multiplies in float32, and an option at its default changes nothing.
    unused = ("implementation", "precision", "dropout_key")
    options = {k: v for k, v in options.items() if v is not None and k not in unused}
    if options.pop("dropout_rate", 0):
        return None
    try:
        inspect.signature(_STAND_INS[name]).bind(*args, **options)
    except TypeError:
        return None
    return _STAND_INS[name](*args, **options)


def _nodes(op: str, operands: Any, shapes: Any, **attributes: Any) -> list[Array]:
    types = tuple(jax.core.ShapedArray(shape, operands[0].dtype) for shape in shapes)
    given, present = jax.tree.flatten(list(operands))
    return node_p.bind(
        *given, op=op, present=present, types=types, attributes=tuple(attributes.items())
    )


def _node(op: str, x: Array, *others: Array, **attributes: Any) -> Array:
    return _nodes(op, (x, *others), [x.shape], **attributes)[0]


def _dense(
    x: Any, kernel: Any, bias: Any = None, *, activation: Any = None, residual: Any = None
) -> Any:
    y = x @ kernel if bias is None else x @ kernel + bias
    if activation in _ACTIVATIONS:
        op, attributes = _ACTIVATIONS[activation]
        y = _node(op, y, **attributes)
    elif activation:
        y = activation_function("dense", activation)(y)
    return y if residual is None else y + residual


def _feed_forward(
    x: Any,
    widen_kernel: Any,
    narrow_kernel: Any,
    widen_bias: Any = None,
    narrow_bias: Any = None,
    *,
    activation: str = "relu",
    gate_kernel: Any = None,
    gate_bias: Any = None,
    residual: Any = None,
) -> Any:
    if gate_kernel is None:
        hidden = _dense(x, widen_kernel, widen_bias, activation=activation)
    else:
        gate = _dense(x, gate_kernel, gate_bias, activation=activation)
        hidden = gate * _dense(x, widen_kernel, widen_bias)
    return _dense(hidden, narrow_kernel, narrow_bias, residual=residual)


def _layer_norm(
    x: Any, scale: Any = None, bias: Any = None, *, eps: float = 1e-5, residual: Any = None
) -> Any:
    if {jnp.shape(each) for each in (scale, bias) if each is not None} != {x.shape[-1:]}:
        return None
    weights = [jnp.ones_like(bias) if scale is None else scale] + [bias] * (bias is not None)
    return _node(
        "LayerNormalization", x if residual is None else x + residual, *weights, epsilon=float(eps)
    )


def _softmax(x: Any, *, axis: int = -1) -> Any:
    return _node("Softmax", x, axis=axis)


def _embedding(table: Any, indices: Any) -> Any:
    return _nodes("Gather", (table, indices), [(*indices.shape, *table.shape[1:])])[0]


def _maxima(implementation: Any, windows: Any, x: Any) -> Any:
    """Without the second pass that XLA needs for NaN."""
    window, stride = (1, *windows.window, 1), (1, *windows.stride, 1)
    return lax.reduce_window(
        x, -jnp.inf, lax.max, window, stride, [(0, 0), *windows.padding, (0, 0)]
    )


def _attention(
    query: Any,
    key: Any,
    value: Any,
    *,
    mask: Any = None,
    causal: bool = False,
    scale: Any = None,
    bias: Any = None,
) -> Any:
    if (group := query.shape[2] // key.shape[2]) > 1:
        key, value = jnp.repeat(key, group, axis=2), jnp.repeat(value, group, axis=2)
    scale = 1 / math.sqrt(query.shape[-1]) if scale is None else scale
    scores = query.swapaxes(1, 2) @ key.transpose(0, 2, 3, 1) * scale
    scores = scores if bias is None else scores + bias
    seen = mask
    if causal:
        earlier = jnp.arange(query.shape[1])[:, None] >= jnp.arange(key.shape[1])
        seen = earlier if mask is None else earlier & mask
    scores = scores if seen is None else scores + jnp.where(seen, 0, _HIDDEN)
    y = _node("Softmax", scores, axis=-1) @ value.swapaxes(1, 2)
    return (y if mask is None else y * seen.any(-1, keepdims=True)).swapaxes(1, 2)


def _recurrent(
    op: str,
    x: Any,
    input_kernel: Any,
    hidden_kernel: Any,
    bias: Any = None,
    *,
    hidden_bias: Any = None,
    state: Any = None,
    reverse: bool = False,
) -> Any:
    (batch, time, _), (hidden, width) = x.shape, hidden_kernel.shape

    def by_gate(weights: Any) -> Array:
        """From our ``[..., gates * hidden]`` to ONNX's ``[1, gates * hidden, ...]``."""
        gates = jnp.split(weights, width // hidden, axis=-1)
        return jnp.concatenate([gates[index] for index in _GATES[op]], axis=-1).T[None]

    biases = [jnp.zeros(width) if each is None else each for each in (bias, hidden_bias)]
    biases = [by_gate(jnp.pad(each, (width - len(each), 0))) for each in biases]
    parts = jax.tree.leaves(state) or [jnp.zeros(hidden)] * (1 + (op == "LSTM"))
    operands = [x.swapaxes(0, 1), by_gate(input_kernel), by_gate(hidden_kernel)]
    operands += [jnp.concatenate(biases, axis=1), None]
    operands += [jnp.broadcast_to(part, (1, batch, hidden)) for part in parts]
    how: dict[str, Any] = {"linear_before_reset": 1} if op == "GRU" else {}
    how |= {"hidden_size": hidden, "direction": "reverse" if reverse else "forward"}
    shapes = [(time, 1, batch, hidden)] + [(1, batch, hidden)] * len(parts)
    y, *last = _nodes(op, operands, shapes, **how)
    final = tuple(part[0] for part in last)
    return y.squeeze(1).swapaxes(0, 1), final if op == "LSTM" else final[0]


_STAND_INS: dict[str, Callable[..., Any]] = {
    "_maxima": _maxima,
    "dense": _dense,
    "dot_product_attention": _attention,
    "embedding": _embedding,
    "feed_forward": _feed_forward,
    "layer_norm": _layer_norm,
    "softmax": _softmax,
    **{op.lower(): partial(_recurrent, op) for op in _GATES},
}
