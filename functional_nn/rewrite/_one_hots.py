"""The gradient of picking one entry from each row, as a cross-entropy does, without a scatter."""

import math
from functools import partial
from typing import Any

import jax.numpy as jnp
from jax import Array, lax
from jax.extend.core import ClosedJaxpr

from functional_nn.rewrite import _jaxprs as jaxprs
from functional_nn.rewrite._graph import Equation, Graph


def with_one_hots(flat: ClosedJaxpr) -> ClosedJaxpr:
    """``flat``, with a comparison for each such scatter. It joins a pass, and needs no zeros."""
    graph = Graph(flat)
    scatters = (each for each in graph.equations if each.primitive.name == "scatter-add")
    found = {id(each): partial(_selected, each) for each in scatters if _is_one_hot(graph, each)}
    return jaxprs.substituted(flat, found)


def _is_one_hot(graph: Graph, scatter: Equation) -> bool:
    zeros, indices, updates = scatter.invars
    numbers, (*rows, _) = scatter.params["dimension_numbers"], zeros.aval.shape or (1,)
    batch = tuple(axis for axis, size in enumerate(rows) if size != 1)
    return (
        graph.literal(zeros) == 0
        and scatter.params["mode"] != lax.GatherScatterMode.CLIP
        and tuple(numbers.scatter_dims_to_operand_dims) == (len(rows),)
        and tuple(numbers.operand_batching_dims) == batch
        and sorted(numbers.scatter_indices_batching_dims)
        == [*numbers.scatter_indices_batching_dims]
        and indices.aval.dtype == jnp.int32
        and indices.aval.size == updates.aval.size == math.prod(rows)
    )


def _selected(scatter: Equation, values: dict[Any, Any]) -> list[Array]:
    zeros, indices, updates = jaxprs.read(values, scatter.invars)
    *rows, width = zeros.shape
    columns = jnp.expand_dims(jnp.arange(width, dtype=jnp.int32), range(len(rows)))
    is_picked = lax.eq(indices.reshape(*rows, 1), columns)
    spread = lax.broadcast_in_dim(updates.reshape(rows), zeros.shape, range(len(rows)))
    return [lax.select(is_picked, spread, zeros)]
