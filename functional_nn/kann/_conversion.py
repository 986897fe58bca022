"""Rewrites our own layers as a KANN graph that computes the same function."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any, Literal

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx

from functional_nn import layers, models, ops
from functional_nn.kann._builder import Builder
from functional_nn.kann._format import Weights
from functional_nn.kann._graph import Flag, FormatError, Graph, Role, Shape
from functional_nn.models._parts import Flatten, GlobalAvgPool, MaxPool2d
from functional_nn.ops.core._checks import check_choice
from functional_nn.ops.spatial._windows import make_axes

Cost = Literal["mse", "ce_multi", "ce_bin", "ce_bin_neg"]

_OUTPUT_OF_COST = {"mse": None, "ce_multi": "softmax", "ce_bin": "sigmoid", "ce_bin_neg": "tanh"}
_ACTIVATIONS = {"relu": "relu", "tanh": "tanh", "sigmoid": "sigm", "softmax": "softmax"}
_FUNCTIONS = {
    getattr(library, name): name
    for library in (ops, jax.nn)
    for name in ("relu", "tanh", "sigmoid", "silu", "softmax")
}
_RECURRENT = (layers.RNN, layers.GRU, layers.LSTM)


class _Unsupported(Exception):
    """Says why KANN cannot compute a layer."""


class Affine:
    """A fixed ``x * scale + shift`` along the last axis, such as a run's preprocessing."""

    def __init__(self, *, scale: Any = None, shift: Any = None) -> None:
        self.scale, self.shift = scale, shift


def convert(model: Any, input_shape: Shape | None, cost: Cost) -> tuple[Graph, Weights]:
    """The graph and weights of ``model``, as it computes in evaluation mode."""
    check_choice("kann.save", cost, _OUTPUT_OF_COST, "cost")
    steps = list(_steps(model, "model"))
    is_recurrent = any(isinstance(layer, _RECURRENT) for _, layer in steps)
    for name, layer in steps:
        if type(layer) not in _CONVERTERS and not any(layer is each for each in _FUNCTIONS):
            raise _refusal(name, layer, "KANN has no such layer")
        if is_recurrent and isinstance(layer, Flatten):
            raise _refusal(name, layer, "a recurrent graph cannot join its time steps")
    shape = input_shape or getattr(model, "input_shape", None) or _shape_taken(steps)
    writer = _Writer(tuple(shape))
    for name, layer in steps:
        try:
            _CONVERTERS.get(type(layer), _Writer.function)(writer, layer)
        except (_Unsupported, FormatError) as error:
            raise _refusal(name, layer, str(error)) from None
    if writer.order is not None or (cost == "ce_multi" and len(writer.example) > 1):
        raise _refusal(*steps[-1], "KANN keeps channels first, so a dense layer must follow it")

    writer.activate(_OUTPUT_OF_COST[cost])
    output = writer.mark(writer.x, roles=writer.nodes[writer.x].roles | Role.OUTPUT)
    total = writer.op(cost, output, writer.feed(writer.example, Role.TARGET))
    writer.mark(
        writer.op("avg", total, flags=Flag.POOLING) if is_recurrent else total, roles=Role.COST
    )
    return writer.finish()


def _steps(model: Any, name: str) -> Iterator[tuple[str, Any]]:
    """The layers in the order that they run, each with its attribute path."""
    if type(model) is models.CharacterRNN:
        yield f"{name}.embed", model.embed
        for index, layer in enumerate(model.recurrent):
            yield from ((f"{name}.recurrent[{index}]", layer), (f"{name}.dropout", model.dropout))
        yield f"{name}.output", model.output
    elif type(model) in (nnx.Sequential, models.MLP, models.CNN):
        yield from _steps(model.layers, f"{name}.layers")
    elif isinstance(model, Sequence | nnx.List):
        is_alone = sum(not isinstance(layer, Affine) for layer in model) == 1
        for index, layer in enumerate(model):
            yield from _steps(layer, name if is_alone else f"{name}[{index}]")
    else:
        yield name, model


def _refusal(name: str, layer: Any, reason: str) -> ValueError:
    kind = getattr(layer, "__name__", type(layer).__name__)
    return ValueError(f"kann.save: cannot write {name} ({kind}): {reason}.")


def _shape_taken(steps: list[tuple[str, Any]]) -> Shape:
    first = next((layer for _, layer in steps if isinstance(layer, nnx.Module)), None)
    if isinstance(first, layers.Embedding):
        return first.embedding.shape[:1]
    if isinstance(first, (layers.Dense, *_RECURRENT)):
        return (first.in_features,)
    raise ValueError("kann.save: pass input_shape=, the shape of one example with channels last.")


class _Writer(Builder):
    """Appends layers to ``x``, which is channels first.

    Attributes:
        order: After flattening, where each of KANN's features lies among ours; None if the same.
    """

    def __init__(self, input_shape: Shape) -> None:
        super().__init__()
        self.x = self.feed((input_shape[-1], *input_shape[:-1]), Role.INPUT)
        self.order: np.ndarray | None = None

    @property
    def example(self) -> Shape:
        return self.shapes[self.x][1:]

    def function(self, function: Callable[..., Any]) -> None:
        if _FUNCTIONS[function] == "softmax":
            self._require_axes(0)
        self.activate(_FUNCTIONS[function])

    def activate(self, name: str | None) -> None:
        if name == "silu":
            self.x = self.op("mul", self.x, self.op("sigm", self.x))
        elif name in _ACTIVATIONS:
            self.x = self.op(_ACTIVATIONS[name], self.x)
        elif name is not None:
            raise _Unsupported(f"KANN has no {name}")

    def dense(self, layer: layers.Dense) -> None:
        self._require_axes(0, layer.in_features)
        self.x = self._project(self.x, self._reordered(layer.kernel))
        self.order = None
        self._scale_and_shift(None, layer.bias)
        self.activate(layer.activation)

    def embedding(self, layer: layers.Embedding) -> None:
        """KANN has no indices, so its input is one-hot."""
        self._require_axes(0, layer.embedding.shape[0])
        self.x = self._project(self.x, layer.embedding[...])

    def convolution(self, layer: layers.Conv1d | layers.Conv2d) -> None:
        self._require_axes(layer.rank, layer.in_features)
        if layer.groups > 1 or max(layer.dilation) > 1:
            raise _Unsupported("KANN's convolutions have no groups or dilation")
        parameters = self._fit_windows(layer.window, layer.stride, layer.padding)
        spatial = tuple(range(layer.rank))
        weights = np.flip(layer.kernel[...], spatial).transpose(-1, -2, *spatial)
        self.x = self.op(f"conv{layer.rank}d", self.x, self.leaf(weights), parameters=parameters)
        self._scale_and_shift(None, layer.bias)
        self.activate(layer.activation)

    def max_pool(self, layer: MaxPool2d) -> None:
        self._require_axes(2)
        window = np.broadcast_to(layer.window, 2).tolist()
        parameters = self._fit_windows(window, window, "VALID")
        self.x = self.op("max2d", self.x, parameters=parameters)

    def global_average(self, layer: GlobalAvgPool) -> None:
        positions = self.op("reshape", self.x, parameters=(0, self.example[0], -1))
        self.x = self.op("reduce_mean", positions, parameters=(2,))

    def flatten(self, layer: Flatten) -> None:
        channels, *plane = self.example
        if plane:
            order = np.arange(np.prod(self.example)).reshape(-1, channels).T.ravel()
            self.order = order if 1 < channels < order.size else None
            self.x = self.op("reshape", self.x, parameters=(0, -1))

    def dropout(self, layer: layers.Dropout) -> None:
        if layer.rate:
            dropped = self.op("dropout", self.x, self.constant(layer.rate))
            self.x = self.op("select", self.x, dropped, parameters=(0,))

    def affine(self, layer: Affine) -> None:
        self._scale_and_shift(layer.scale, layer.shift, Flag.CONSTANT)

    def batch_norm(self, layer: layers.BatchNorm) -> None:
        scale = layer.scale[...] / jnp.sqrt(layer.var[...] + layer.eps)
        self._scale_and_shift(scale, layer.bias[...] - scale * layer.mean[...])
        self.activate(layer.activation)

    def layer_norm(self, layer: layers.LayerNorm) -> None:
        self._require_axes(0)
        self.x = self._standardized(self.x, layer.eps)
        self._scale_and_shift(layer.scale, layer.bias)

    def recurrent(self, layer: Any) -> None:
        self._require_axes(0, layer.in_features)
        if layer.reverse:
            raise _Unsupported("KANN runs sequences forwards only")
        size, flag = layer.hidden_features, Flag.CONSTANT if layer.start is None else Flag.VARIABLE
        hidden, *memory = (
            self.leaf(part, flag) for part in jax.tree.leaves(layer.initial_state(1))
        )

        def project(x: int, kernel: nnx.Param, scale: nnx.Param | None) -> int:
            y = self._project(x, kernel[...])
            return y if scale is None else self.op("mul", self._standardized(y), self.leaf(scale))

        def gates(x: int) -> list[int]:
            return [self.crop(x, 1, gate * size, (gate + 1) * size) for gate in range(layer.gates)]

        # The first state has one row and KANN repeats only a second operand, so it comes second.
        fed = project(self.x, layer.input_kernel, layer.input_scale)
        fed = self.op("add", fed, self.leaf(layer.bias))
        recalled = project(hidden, layer.hidden_kernel, layer.hidden_scale)
        if isinstance(layer, layers.GRU):
            self.x = self._gru_step(gates(fed), gates(recalled), hidden, layer.hidden_bias)
        elif isinstance(layer, layers.LSTM):
            self.x = self._lstm_step(gates(self.op("add", fed, recalled)), *memory)
        else:
            self.x = self.op("tanh", self.op("add", fed, recalled))
        self.mark(self.x, replaces=hidden)

    def _gru_step(self, fed: list[int], recalled: list[int], hidden: int, bias: Any) -> int:
        reset, keep = (self.op("sigm", self.op("add", fed[i], recalled[i])) for i in (0, 1))
        inner = recalled[2] if bias is None else self.op("add", recalled[2], self.leaf(bias))
        candidate = self.op("tanh", self.op("add", fed[2], self.op("mul", reset, inner)))
        new = self.op("mul", self.op("1minus", keep), candidate)
        return self.op("add", new, self.op("mul", keep, hidden))

    def _lstm_step(self, gates: list[int], memory: int) -> int:
        kinds = ("sigm", "sigm", "tanh", "sigm")
        forget, write, candidate, output = map(self.op, kinds, gates)
        new = self.op("add", self.op("mul", forget, memory), self.op("mul", write, candidate))
        return self.op("mul", output, self.op("tanh", self.mark(new, replaces=memory)))

    def _require_axes(self, spatial: int, channels: int | None = None) -> None:
        if len(self.example) != spatial + 1 or channels not in (None, self.example[0]):
            shape = (*self.example[1:], self.example[0])
            raise _Unsupported(f"in KANN it cannot take examples of shape {shape}")

    def _reordered(self, rows: Any) -> np.ndarray:
        return np.asarray(rows)[... if self.order is None else self.order]

    def _project(self, x: int, kernel: Any) -> int:
        return self.op("cmul", x, self.leaf(kernel.T))

    def _scale_and_shift(self, scale: Any, shift: Any, flag: Flag = Flag.VARIABLE) -> None:
        for name, values in (("mul", scale), ("add", shift)):
            if values is not None:
                each = np.broadcast_to(values, self.example[:1])
                self.x = self.per_channel(name, self.x, self._reordered(each), flag)

    def _standardized(self, x: int, eps: float = 1e-5) -> int:
        """KANN's own stdnorm has no epsilon, so it would be another function."""
        centred = self.op("sub", x, self.row_means(x))
        variance = self.op("add", self.row_means(self.op("square", centred)), self.constant(eps))
        exponent = self.op("mul", self.op("log", variance), self.constant(-0.5))
        return self.op("mul", centred, self.op("exp", exponent))

    def _fit_windows(self, window: Sequence[int], stride: Any, padding: Any) -> list[int]:
        """Pads and crops ``x`` until the windows cover it exactly, and gives their parameters."""
        ours = jax.ShapeDtypeStruct((1, *self.example[1:], self.example[0]), jnp.float32)
        try:
            axes = make_axes("it", ours, window, stride, padding)  # type: ignore[arg-type]
        except ValueError:
            raise _Unsupported(
                f"its window is larger than examples of shape {ours.shape[1:]}"
            ) from None
        for index, axis in enumerate(axes, start=2):
            padded = self.zero_pad(self.x, index, axis.before, axis.after)
            self.x = self.crop(padded, index, 0, axis.reach(axis.outputs))
        return [value for axis in axes for value in (axis.taps, axis.stride, 0, 0)]


_CONVERTERS: dict[type, Callable[[_Writer, Any], None]] = {
    layers.Dense: _Writer.dense,
    layers.Embedding: _Writer.embedding,
    layers.Conv1d: _Writer.convolution,
    layers.Conv2d: _Writer.convolution,
    layers.Dropout: _Writer.dropout,
    layers.BatchNorm: _Writer.batch_norm,
    layers.LayerNorm: _Writer.layer_norm,
    MaxPool2d: _Writer.max_pool,
    GlobalAvgPool: _Writer.global_average,
    Flatten: _Writer.flatten,
    Affine: _Writer.affine,
    **dict.fromkeys(_RECURRENT, _Writer.recurrent),
}
