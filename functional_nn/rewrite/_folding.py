"""Folds batch norm, once its statistics are fixed, into the convolution before it."""

import dataclasses
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from fnn_kernels.dispatch.operation import Operation, dispatch_p
from fnn_kernels.normalization import batch_norm
from fnn_kernels.spatial import convolution
from jax import Array
from jax.extend.core import ClosedJaxpr

from functional_nn.rewrite import _jaxprs as jaxprs
from functional_nn.rewrite._graph import Equation, Graph, is_view


def with_norms_folded(flat: ClosedJaxpr, known: Sequence[bool]) -> ClosedJaxpr:
    """``flat``, given which of its arguments are weights, with the folds that it allows."""
    graph = Graph(flat)
    inputs = [v for v, is_known in zip(flat.jaxpr.invars, known, strict=True) if not is_known]
    dependent, _ = jaxprs.downstream(graph.equations, inputs)
    varying = {*inputs, *(v for equation in dependent for v in equation.outvars)}
    folds: dict[int, jaxprs.Substitute] = {}
    for equation in dependent:
        if not varying.intersection(jaxprs.variables(equation.invars[1:])):
            if equation.primitive.name == "conv_general_dilated":
                folds |= _of_lax(graph, equation, varying)
            elif _is_operation(equation, convolution.result):
                folds |= _of_operators(graph, equation, varying)
    return jaxprs.substituted(flat, folds)


def _offset_and_gain(affine: Callable[[Array], Array], origin: Array) -> tuple[Array, Array]:
    offset, gain = jax.jvp(affine, (origin,), (jnp.ones_like(origin),))
    return offset, gain.reshape(-1)


def _of_lax(graph: Graph, conv: Equation, varying: set[Any]) -> dict[int, jaxprs.Substitute]:
    """A stock norm is arithmetic with one constant for each channel."""
    (y,), (_, kernel_axes, result_axes) = conv.outvars, conv.params["dimension_numbers"]
    shape = tuple(n if axis == result_axes[1] else 1 for axis, n in enumerate(y.aval.shape))
    steps, last = [], y
    while step := graph.only_reader(last, "add", "sub", "mul", "div"):
        other = step.invars[1]
        if other.aval.shape not in ((), shape) or varying.intersection(jaxprs.variables([other])):
            break
        steps.append(step)
        last = step.outvars[0]
    scales = any(step.primitive.name in ("mul", "div") for step in steps)
    if not scales or any(x.aval.dtype != jnp.float32 for x in (*conv.invars, y)):
        return {}

    def fold(values: dict[Any, Any]) -> list[Array]:
        def affine(z: Array) -> Array:
            return jaxprs.run_equations(steps, values | {y: z}, [last])[0]

        offset, gain = _offset_and_gain(affine, jnp.zeros(shape, jnp.float32))
        x, kernel = jaxprs.read(values, conv.invars)
        scaled = kernel * jnp.expand_dims(gain, kernel_axes[1:])
        return [jaxprs.bind(conv, [x, scaled])[0] + offset]

    return {id(steps[-1]): fold}


def _is_operation(equation: Equation | None, operation: Operation) -> bool:
    call = equation and equation.primitive is dispatch_p and equation.params["call"]
    return bool(call and call.operation == operation and not call.mapped)


def _of_operators(graph: Graph, conv: Equation, varying: set[Any]) -> dict[int, jaxprs.Substitute]:
    """Our norm's residual and activation go into the convolution's kernel too."""
    y, options = conv.outvars[0], dict(conv.params["call"].options)
    has_ending = any(map(options.get, ("activation", "transposed")))
    channels = y.aval.shape[-1:]
    while (view := graph.only_reader(y, "reshape")) and is_view(view):
        y = view.outvars[0]
    norm = graph.only_reader(y, dispatch_p.name)
    if has_ending or conv.params["call"].present[3] or not _is_operation(norm, batch_norm.output):
        return {}
    assert norm is not None
    call = norm.params["call"]
    per_channel = [axis is None for axis in call.batch_axes()[0]]
    statistics = jaxprs.variables(x for x, own in zip(norm.invars, per_channel, strict=True) if own)
    is_alike = norm.invars[0] is y and y.aval.shape[-1:] == channels
    if not is_alike or varying.intersection(statistics) or conv.invars[1].aval.dtype != jnp.float32:
        return {}
    return {id(norm): partial(_fold_operators, conv, norm, per_channel)}


def _fold_operators(
    conv: Equation, norm: Equation, per_channel: list[bool], values: dict[Any, Any]
) -> list[Array]:
    call, result = norm.params["call"], conv.outvars[0].aval
    (x, kernel, *bias), operands = (
        jaxprs.read(values, conv.invars),
        jaxprs.read(values, norm.invars),
    )
    options = dict(call.options)
    linear = dataclasses.replace(call, options=tuple((options | {"activation": None}).items()))

    def affine(z: Array) -> Array:
        others = zip(operands[1:], per_channel[1:], strict=True)
        return linear.definition(z, *(x if own else jnp.zeros_like(z) for x, own in others))[0]

    origin = sum(bias, jnp.zeros(result.shape[-1], jnp.float32))
    offset, gain = _offset_and_gain(affine, jnp.expand_dims(origin, range(operands[0].ndim - 1)))
    residuals = [x for x, own in zip(operands[1:], per_channel[1:], strict=True) if not own]
    y = convolution.convolve(
        x,
        kernel * gain[None, None, None],
        offset.reshape(-1),
        *(each.reshape(result.shape) for each in residuals),
        **dict(conv.params["call"].options) | {"activation": options["activation"]},
    )
    return [y.reshape(operands[0].shape)]
