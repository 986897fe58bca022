"""Matrix products, convolutions and pooling. ONNX has its channels before the spatial axes."""

import math
from functools import partial
from typing import Any

import numpy as np

from functional_nn.onnx._arrays import pad
from functional_nn.onnx._elementwise import Rule, apply
from functional_nn.onnx._graph import Graph


def _dot_general(
    graph: Graph, a: Any, b: Any, *, out: Any, dimension_numbers: Any, **_: Any
) -> Any:
    (summed_a, summed_b), (batch_a, batch_b) = dimension_numbers
    free_a = [axis for axis in range(a.ndim) if axis not in (*summed_a, *batch_a)]
    free_b = [axis for axis in range(b.ndim) if axis not in (*summed_b, *batch_b)]
    batch, depth = [a.shape[axis] for axis in batch_a], math.prod(a.shape[i] for i in summed_a)
    rows, columns = [a.shape[axis] for axis in free_a], math.prod(b.shape[i] for i in free_b)
    rows = rows if rows and not batch else [math.prod(rows)]
    a = graph.reshape(graph.transpose(a, [*batch_a, *free_a, *summed_a]), (*batch, *rows, depth))
    b = graph.reshape(graph.transpose(b, [*batch_b, *summed_b, *free_b]), (*batch, depth, columns))
    a, b = graph.cast(a, out.dtype), graph.cast(b, out.dtype)
    return graph.reshape(graph.node("MatMul", a, b, shape=(*batch, *rows, columns)), out.shape)


def _convolution(graph: Graph, x: Any, kernel: Any, *, out: Any, **how: Any) -> Any:
    if how["batch_group_count"] != 1:
        raise NotImplementedError("a convolution with groups in its batch")
    layout, padding, gaps = how["dimension_numbers"], how["padding"], how["lhs_dilation"]
    x = graph.cast(graph.transpose(x, layout.lhs_spec), out.dtype)
    kernel = graph.cast(graph.transpose(kernel, layout.rhs_spec), out.dtype)
    if max(gaps) > 1 or min(map(min, padding)) < 0:
        config = [(*sides, gap - 1) for sides, gap in zip(padding, gaps, strict=True)]
        x = pad(graph, x, np.zeros((), x.dtype), padding_config=[(0, 0, 0)] * 2 + config)
        padding = [(0, 0)] * len(gaps)
    y = graph.node(
        "Conv",
        x,
        kernel,
        shape=[out.shape[axis] for axis in layout.out_spec],
        strides=how["window_strides"],
        dilations=how["rhs_dilation"],
        pads=_sides(padding),
        group=how["feature_group_count"],
    )
    return graph.transpose(y, np.argsort(layout.out_spec).tolist())


def _pool(op: str, graph: Graph, x: Any, *, out: Any, **how: Any) -> Any:
    window, strides, padding = how["window_dimensions"], how["window_strides"], how["padding"]
    still = [i for i in range(x.ndim) if (window[i], strides[i], *padding[i]) == (1, 1, 0, 0)]
    if len(still) < 2 or max(*how["base_dilation"], *how["window_dilation"]) > 1:
        raise NotImplementedError("a pool that is dilated, or has no batch and channel axes")
    order = [still[0], still[-1], *(i for i in range(x.ndim) if i not in (still[0], still[-1]))]
    window, strides, padding = ([each[i] for i in order[2:]] for each in (window, strides, padding))
    options = {"kernel_shape": window, "strides": strides, "pads": _sides(padding)}
    options |= {"count_include_pad": 1} if op == "AveragePool" else {}
    y = graph.node(op, graph.transpose(x, order), shape=[out.shape[i] for i in order], **options)
    y = apply("Mul", graph, y, math.prod(window)) if op == "AveragePool" else y
    return graph.transpose(y, np.argsort(order).tolist())


def _sides(padding: Any) -> Any:
    """Every axis's start, then every axis's end."""
    return [int(sides[end]) for end in (0, 1) for sides in padding]


RULES: dict[str, Rule] = {
    "conv_general_dilated": _convolution,
    "dot_general": _dot_general,
    "reduce_window_max": partial(_pool, "MaxPool"),
    "reduce_window_sum": partial(_pool, "AveragePool"),
}
