"""Adds a JAX function to an ONNX graph, one primitive at a time."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import jax
import numpy as np
from jax.extend.core import JaxprEqn

from functional_nn.onnx import _arrays, _elementwise, _products
from functional_nn.onnx._graph import Graph, Tensor
from functional_nn.onnx._stand_ins import node_p, stand_in
from functional_nn.ops.core._replaceable import replacement
from functional_nn.rewrite._jaxprs import bind, opened, pruned, walk
from functional_nn.rewrite._to_lax import with_definitions


class Translator(Graph):
    """A graph that JAX functions can be added to."""

    def apply(self, function: Callable[..., Any], *inputs: Any) -> Any:
        """``function(*inputs)``, as tensors. Inputs of 64 bits are first narrowed."""
        narrow = [self.cast(x, jax.dtypes.canonicalize_dtype(x.dtype)) for x in inputs]
        types = [jax.ShapeDtypeStruct(x.shape, x.dtype) for x in narrow]
        trace = partial(jax.make_jaxpr(with_definitions(function), return_shape=True), *types)
        try:
            with replacement(stand_in):
                program, results = trace()
        except NotImplementedError:  # The stand-ins cannot be mapped or differentiated.
            program, results = trace()
        return jax.tree.unflatten(jax.tree.structure(results), _run(self, pruned(program), narrow))


def _run(graph: Graph, program: Any, inputs: Sequence[Any]) -> list[Any]:
    def visit(equation: JaxprEqn, operands: list[Any]) -> Sequence[Any]:
        try:
            results = _equation(graph, equation, list(map(_as_value, operands)))
        except NotImplementedError as error:
            raise ValueError(f"ONNX export cannot translate {error}. Use .stablehlo.") from None
        return results if equation.primitive.multiple_results else [results]

    results = zip(walk(program, inputs, visit), _types(opened(program).outvars), strict=True)
    return [graph.expand(_as_value(x), each.shape) for x, each in results]


def _types(atoms: Sequence[Any]) -> list[Any]:
    return [atom.aval for atom in atoms]


def _as_value(x: Any) -> Any:
    if jax.dtypes.issubdtype(getattr(x, "dtype", float), jax.dtypes.prng_key):
        raise NotImplementedError("a random draw")
    return x if isinstance(x, Tensor) else np.asarray(x)


def _equation(graph: Graph, equation: JaxprEqn, operands: list[Any]) -> Any:
    """Its results, which may still need broadcasting to their types."""
    name, how = equation.primitive.name, equation.params
    inputs, types = _types(equation.invars), _types(equation.outvars)
    operands = [graph.cast(x, each.dtype) for x, each in zip(operands, inputs, strict=True)]
    is_constant = all(isinstance(x, np.ndarray) for x in operands)
    if name == "broadcast_in_dim":
        return _arrays.broadcast_in_dim(graph, *operands, out=types[0], **how)
    if rule := _elementwise.RULES.get(name):
        if is_constant:
            return _fold(equation, np.broadcast_arrays(*operands))
        return rule(graph, *operands, **how)
    operands = [graph.expand(x, each.shape) for x, each in zip(operands, inputs, strict=True)]
    if equation.primitive is node_p:
        return graph.nodes(
            how["op"], how["present"].unflatten(operands), types, **dict(how["attributes"])
        )
    is_static = all(isinstance(size, int) for each in inputs + types for size in each.shape)
    if is_constant and operands and is_static and name != "scan":
        return _fold(equation, operands)
    if rule := _RULES.get(name):
        out = types if equation.primitive.multiple_results else types[0]
        return rule(graph, *operands, out=out, **how)
    raise NotImplementedError(f"JAX's {name}")


def _fold(equation: JaxprEqn, operands: Sequence[Any]) -> Any:
    """Work on the weights alone is done now."""
    results = list(map(_as_value, bind(equation, operands)))
    return results if equation.primitive.multiple_results else results[0]


def _scan(graph: Graph, *operands: Any, out: Any, jaxpr: Any, reverse: bool, **how: Any) -> Any:
    inputs, outputs = _types(opened(jaxpr).invars), _types(opened(jaxpr).outvars)
    # Only what is scanned over, or stacked, has one more axis outside the loop than inside it.
    sliced = sum(x.ndim > each.ndim for x, each in zip(operands, inputs, strict=True))
    stacked = sum(x.ndim > each.ndim for x, each in zip(out, outputs, strict=True))
    if not sliced:
        raise NotImplementedError("a scan over no array")
    fixed, body = len(operands) - sliced - (len(out) - stacked), Graph(graph)
    varying = [body.input(None, each.shape, each.dtype) for each in inputs[fixed:]]
    for result in _run(body, jaxpr, [*operands[:fixed], *varying]):
        body.output(None, result)
    directions = {"scan_input_directions": [int(reverse)] * sliced}
    directions |= {"scan_output_directions": [int(reverse)] * stacked} if stacked else {}
    return graph.nodes(
        "Scan",
        operands[fixed:],
        out,
        body=body.finish("step"),
        num_scan_inputs=sliced,
        **directions,
    )


_RULES = _arrays.RULES | _products.RULES | {"scan": _scan}
