"""An ONNX graph under construction, in which sizes may be symbolic."""

import ast
import itertools
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import jax
import numpy as np
from onnx import ModelProto, helper, numpy_helper

_OPSETS = {"": 20, "ai.onnx.ml": 3}
_IR_VERSION = 9
_ARITHMETIC = {"Add": "Add", "Sub": "Sub", "Mult": "Mul", "Pow": "Pow", "floordiv": "Div"}
_ARITHMETIC |= {"mod": "Mod", "max": "Max", "min": "Min"}


@dataclass(frozen=True)
class Tensor:
    """A value of the graph. Wherever one is taken, a NumPy array may stand as a constant.

    Attributes:
        source: The tensor that this one is a reshape or a transpose of, if it is one.
        order: For a transpose, the axes of ``source`` in their new order.
    """

    name: str
    shape: tuple[Any, ...]
    dtype: np.dtype
    source: "Tensor | None" = None
    order: tuple[int, ...] = ()

    @property
    def ndim(self) -> int:
        return len(self.shape)


def stored_as(dtype: Any) -> np.dtype:
    """Runtimes have few kernels for half precision, and ONNX's strings are NumPy's objects."""
    dtype = np.dtype(dtype)
    if dtype.name in ("bfloat16", "float16"):
        return np.dtype(np.float32)
    return np.dtype(object) if dtype.kind == "U" else dtype


class Graph:
    """Collects nodes. With a ``parent``, it is the body of one of that graph's nodes."""

    def __init__(self, parent: "Graph | None" = None) -> None:
        self._root: Graph = parent._root if parent else self
        self._nodes: list[Any] = []
        self._inputs: list[Any] = []
        self._outputs: list[Any] = []
        self._checks: list[Tensor] = []
        self._constants: dict[Any, Any] = {}
        self._numbers, self._scope = itertools.count(), jax.export.SymbolicScope()
        self._axes: dict[str, tuple[Tensor, int]] = {}
        self._known: dict[Any, list[str]] = {}
        (self.batch,) = jax.export.symbolic_shape("batch", scope=self._root._scope)

    def input(self, name: str | None, shape: Sequence[Any], dtype: Any) -> Tensor:
        """Declares an input, which gives its symbolic sizes their values."""
        tensor = Tensor(name or self._new_name(), tuple(shape), stored_as(dtype))
        self._inputs.append(_described(tensor))
        for axis, size in enumerate(shape):
            self._axes.setdefault(str(size), (tensor, axis))
        return tensor

    def output(self, name: str | None, value: Any) -> None:
        """Declares an output, under its :meth:`output_name`."""
        name = self.output_name(name) if name else self._new_name()
        tensor = Tensor(name, value.shape, stored_as(value.dtype))
        for zero in self._checks if tensor.dtype == np.float32 else ():
            value = self.node("Add", value, zero)  # Or a runtime might drop the check as unused.
        self._nodes.append(helper.make_node("Identity", [self._name(value)], [tensor.name]))
        self._outputs.append(_described(tensor))

    def fail_if(self, condition: Tensor, message: str) -> None:
        """ONNX has no assertion, but an index out of range is an error that names its node."""
        index = self.cast(condition, np.int32)
        zero = self.node("Gather", np.zeros(1, np.float32), index, shape=(), name=message)
        self._checks.append(zero)

    def output_name(self, name: str) -> str:
        """``name``, unless an input has taken it."""
        is_taken = any(name == each.name for each in self._inputs)
        return self.output_name(f"new_{name}") if is_taken else name

    def nodes(
        self, op: str, inputs: Sequence[Any], types: Sequence[Any], **how: Any
    ) -> list[Tensor]:
        """Adds a node with results of these ``types``. An input that is None is left out."""
        names = tuple(map(self._name, inputs))
        if (key := (op, names, repr(how))) not in self._known:
            self._known[key] = [self._new_name() for _ in types]
            self._nodes.append(helper.make_node(op, names, self._known[key], **how))
        pairs = zip(self._known[key], types, strict=True)
        return [Tensor(name, tuple(each.shape), stored_as(each.dtype)) for name, each in pairs]

    def node(
        self, op: str, *inputs: Any, shape: Any = None, dtype: Any = None, **how: Any
    ) -> Tensor:
        """Adds a node with one result, by default of its first input's shape and dtype."""
        like = Tensor("", inputs[0].shape if shape is None else shape, dtype or inputs[0].dtype)
        return self.nodes(op, inputs, [like], **how)[0]

    def cast(self, x: Any, dtype: Any) -> Any:
        if (dtype := stored_as(dtype)) == stored_as(x.dtype):
            return x
        if isinstance(x, np.ndarray):
            return x.astype(dtype)
        return self.node("Cast", x, dtype=dtype, to=helper.np_dtype_to_tensor_dtype(dtype))

    def transpose(self, x: Any, order: Sequence[int]) -> Any:
        if isinstance(x, np.ndarray):
            return x.transpose(order)
        if list(order) == sorted(order):
            return x
        if x.order:
            return self.transpose(x.source, [x.order[axis] for axis in order])
        y = self.node("Transpose", x, shape=[x.shape[axis] for axis in order], perm=list(order))
        return replace(y, source=x, order=tuple(order))

    def reshape(self, x: Any, shape: Sequence[Any]) -> Any:
        if tuple(shape) == x.shape:
            return x
        if isinstance(x, np.ndarray):
            return x.reshape(shape)
        if x.source and not x.order:
            return self.reshape(x.source, shape)
        # A 0 copies the input's size, and one -1 is worked out: neither needs arithmetic.
        sizes = [
            0 if _is_symbolic(size) and x.shape[axis : axis + 1] == (size,) else size
            for axis, size in enumerate(shape)
        ]
        if sum(map(_is_symbolic, sizes)) == 1 and 0 not in sizes:
            sizes = [-1 if _is_symbolic(size) else size for size in sizes]
        return replace(self.node("Reshape", x, self.sizes(sizes), shape=shape), source=x)

    def expand(self, x: Any, shape: Sequence[Any]) -> Any:
        """``x`` broadcast to ``shape``."""
        if tuple(shape) == x.shape:
            return x
        if isinstance(x, np.ndarray) and not any(map(_is_symbolic, shape)):
            return np.broadcast_to(x, shape)
        return self.node("Expand", x, self.sizes(shape), shape=shape)

    def sizes(self, sizes: Sequence[Any]) -> Any:
        """A vector of int64, from numbers, symbolic sizes and scalar tensors."""
        if not any(map(_is_symbolic, sizes)):
            return np.array(sizes, np.int64)
        parts = [
            self.reshape(self.cast(size, np.int64), (1,))
            if isinstance(size, Tensor)
            else self._root._evaluate(ast.parse(str(size).replace("^", "**"), mode="eval").body)
            for size in sizes
        ]
        return self.node("Concat", *parts, shape=(len(sizes),), axis=0)

    def finish(self, name: str) -> Any:
        """The graph, without the nodes and constants that no output needs."""
        needed, nodes = {output.name for output in self._outputs}, []
        for node in reversed(self._nodes):
            if needed.intersection(node.output):
                nodes.append(node)
                needed.update(_read_by(node))
        constants = [
            numpy_helper.from_array(array, label)
            for label, array in self._constants.values()
            if label in needed
        ]
        return helper.make_graph(nodes[::-1], name, self._inputs, self._outputs, constants)

    def model(self, metadata: dict[str, str]) -> ModelProto:
        """The whole file's contents."""
        used = {""} | {node.domain for node in self._nodes}
        opsets = [helper.make_opsetid(domain, _OPSETS.get(domain, 1)) for domain in sorted(used)]
        model = helper.make_model(
            self.finish("model"),
            opset_imports=opsets,
            ir_version=_IR_VERSION,
            producer_name="functional-nn",
        )
        helper.set_model_props(model, metadata)
        return model

    def _evaluate(self, size: Any) -> Any:
        """A symbolic size, as JAX prints it, as a vector of one int64."""
        match size:
            case ast.Constant(value):
                return np.array([value], np.int64)
            case ast.Name(name):
                tensor, axis = self._axes[name]
                return self.node(
                    "Shape", tensor, shape=(1,), dtype="int64", start=axis, end=axis + 1
                )
            case ast.UnaryOp(_, operand):
                return self.node("Neg", self._evaluate(operand))
            case ast.BinOp(left, op, right):
                name, operands = type(op).__name__, [left, right]
            case _:
                name, operands = size.func.id, size.args
        return self.node(_ARITHMETIC[name], *map(self._evaluate, operands))

    def _name(self, value: Any) -> str:
        if value is None or isinstance(value, Tensor):
            return value.name if value else ""
        array = np.asarray(value, stored_as(value.dtype), order="C")
        content = tuple(array.flat) if array.dtype == object else array.tobytes()
        key, constants = (array.dtype, array.shape, content), self._root._constants
        if key not in constants:
            constants[key] = self._new_name(), array
        return constants[key][0]

    def _new_name(self) -> str:
        return f"fnn/{next(self._root._numbers)}"


def _is_symbolic(size: Any) -> bool:
    return not isinstance(size, int | np.integer | np.ndarray)


def _described(tensor: Tensor) -> Any:
    shape = [str(size) if _is_symbolic(size) else int(size) for size in tensor.shape]
    kind = helper.np_dtype_to_tensor_dtype(tensor.dtype)
    return helper.make_tensor_value_info(tensor.name, kind, shape)


def _read_by(node: Any) -> list[str]:
    inner = (each for attribute in node.attribute for each in attribute.g.node)
    return [*node.input, *(name for each in inner for name in _read_by(each))]
