"""Evaluates a graph. What KANN unrolls over time runs here as one `scan` per pivot."""

from collections.abc import Collection, Container, Iterable
from dataclasses import dataclass, replace
from functools import partial
from math import prod
from typing import Any, Self

import jax
import jax.numpy as jnp
from jax import Array, lax

from functional_nn import ops
from functional_nn.kann._faults import apply_as_kann
from functional_nn.kann._feeds import Feeder, Values
from functional_nn.kann._generator import first_normal_draws
from functional_nn.kann._graph import Flag, Graph, Node
from functional_nn.kann._operators import apply_random


@dataclass(frozen=True)
class Request:
    """The static half of an evaluation."""

    graph: Graph
    wanted: int
    training: bool
    replay_draws: bool  # Sample what KANN samples first after loading the file.
    steps: tuple[int | None, ...] = ()  # For each pivot; None takes it from the feeds.


@partial(jax.jit, static_argnums=0)
def run_sequences(
    request: Request, feeder: Feeder, weights: Values, fed: Values, key: Array | None
) -> Array:
    """The wanted node's value. Nodes below a pivot, fed or wanted, have a leading time axis."""
    batch_axes = {i: int(request.graph.is_sequence(i)) for i in (*fed, request.wanted)}
    is_single = bool(fed) and all(
        feeder.lacks_batch(index, array.shape[batch_axes[index] :]) for index, array in fed.items()
    )
    if is_single:
        fed = {index: jnp.expand_dims(array, batch_axes[index]) for index, array in fed.items()}
    value = _run_batch(_Evaluator.of(request, key), weights, feeder.fit(fed, timed=True))
    axis = batch_axes[request.wanted]
    return value.squeeze(axis) if is_single and value.shape[axis : axis + 1] == (1,) else value


def _run_batch(evaluator: "_Evaluator", weights: Values, given: Values) -> Array:
    request, graph = evaluator.request, evaluator.request.graph
    needed = evaluator.ancestors([request.wanted], given, through_time=True)
    values = weights | given
    sequences: Values = {}
    steps = request.steps or (None,) * len(graph.loops)
    for (pivot, body), length in zip(graph.loops.items(), steps, strict=True):
        if (pivot in needed and pivot not in given) or body & needed:
            feeds = {index: given[index] for index in body & given.keys()}
            sequences = evaluator.run_loop(pivot, needed, values, feeds, length) | sequences
    if request.wanted in sequences:
        return sequences[request.wanted]
    evaluator.compute([request.wanted], values)
    return values[request.wanted]


@partial(jax.jit, static_argnums=0)
def run_step(
    request: Request, feeder: Feeder, weights: Values, fed: Values, state: Values, key: Array | None
) -> tuple[Array, Values]:
    """The wanted node's value and the next states, for one time step. Nothing is pooled."""
    evaluator, given = _Evaluator.of(request, key), feeder.fit(fed, timed=False) | state
    needed = evaluator.ancestors([request.wanted], given, through_time=True)
    states = {state: source for state, source in request.graph.states.items() if source in needed}
    values = weights | given
    values |= evaluator.first_states(states, values, given.values())
    evaluator.compute([request.wanted, *states.values()], values, advance=True)
    return values[request.wanted], {state: values[state] for state in states}


@dataclass(frozen=True)
class _Evaluator:
    request: Request
    key: Array
    time: Array | None = None  # The step, inside a loop.

    @classmethod
    def of(cls, request: Request, key: Array | None) -> Self:
        return cls(request, jax.random.key(0) if key is None else key)

    def ancestors(
        self, roots: Iterable[int], known: Container[int], *, through_time: bool = False
    ) -> set[int]:
        """The roots and all that they depend on, as far down as the known nodes."""
        graph = self.request.graph
        found: set[int] = set()
        pending = list(roots)
        while pending:
            if (index := pending.pop()) in found:
                continue
            found.add(index)
            if index not in known:
                operands = self._operands(graph.nodes[index])
                pending += operands
                if through_time:
                    pending += [graph.states[child] for child in operands if child in graph.states]
        return found

    def compute(self, roots: Iterable[int], values: Values, *, advance: bool = False) -> None:
        """Adds the roots to ``values``. With ``advance``, states also take their next values."""
        for index in sorted(self.ancestors(roots, values) - values.keys()):
            node = self.request.graph.nodes[index]
            if not node.op:
                raise ValueError(
                    f"kann: node {self.request.wanted} depends on the feed at node {index} "
                    f"(label {node.label}), which was not given."
                )
            values[index] = self._apply(index, [values[child] for child in self._operands(node)])
            if advance and node.replaces is not None:
                values[node.replaces] = values[index]

    def first_states(self, states: Collection[int], values: Values, fed: Iterable[Array]) -> Values:
        """The states' first values, each with a row for every example in the ``fed`` arrays."""
        graph, values = self.request.graph, dict(values)
        self.compute(states, values)
        batch = next((array.shape[0] for array in fed if array.ndim), 1)
        first = {}
        for state in states:
            shape, value = graph.shapes[graph.states[state]], values[state]
            copies = batch if value.size == prod(shape) else 1
            rows = jnp.broadcast_to(value, (copies, *value.shape))
            first[state] = rows.reshape((-1, *shape[1:]) if shape else ())
        return first

    def run_loop(
        self, pivot: int, needed: set[int], values: Values, feeds: Values, length: int | None
    ) -> Values:
        """Runs the nodes below a pivot, and returns the sequences that are wanted of them.

        ``values`` gains the pivot and, as in KANN, the last step of the other nodes.
        """
        graph, wanted = self.request.graph, self.request.wanted
        body = graph.loops[pivot] & needed
        states = [state for state, source in graph.states.items() if source in body]
        (pooled,) = graph.nodes[pivot].children
        pools = pivot in needed and pivot not in values
        recorded = body | {pooled} if pools else body
        outside = {index: value for index, value in values.items() if index not in body}
        length = _loop_length(pivot, feeds, length)

        def advance(carry: Values, inputs: tuple[Array, Values]) -> tuple[Values, Any]:
            time, current = inputs
            now = outside | carry | current
            replace(self, time=time).compute(recorded, now, advance=True)
            # XLA drops the sequences that nothing reads.
            return {state: now[state] for state in states}, {i: now[i] for i in recorded}

        at_start = {index: feed[0] for index, feed in feeds.items()}
        fed_once = [i for i in graph.of_kind("feed") if i in values and not graph.is_sequence(i)]
        fed = [*at_start.values(), *(values[index] for index in fed_once)]
        first = self.first_states(states, outside | at_start, fed)
        last, sequences = lax.scan(advance, first, (jnp.arange(length), feeds))
        values |= {index: sequences[index][-1] for index in body} | last
        if pools:
            values[pivot] = _pool_over_time(pivot, graph.nodes[pivot], sequences[pooled])
        return {index: sequences[index] for index in {wanted} & body}

    def _operands(self, node: Node) -> tuple[int, ...]:
        return (node.children[self.request.training],) if node.is_switch else node.children

    def _apply(self, index: int, inputs: list[Array]) -> Array:
        graph = self.request.graph
        node = graph.nodes[index]
        if node.is_switch or (node.is_pivot and node.op == "select"):
            return inputs[0]
        if node.op == "dropout":
            source = node.children[0]
            if graph.nodes[source].kind in ("var", "const") and source not in graph.states:
                return inputs[0]
        if node.op in ("dropout", "sample_normal"):
            return apply_random(node, inputs, self._draw(index, inputs[0]))
        try:
            return apply_as_kann(node, inputs)
        except TypeError as error:  # A file's shapes are checked only for one example and step.
            shapes = " and ".join(str(x.shape) for x in inputs)
            raise ValueError(f"kann: node {index} ({node.op}) cannot take {shapes}.") from error

    def _draw(self, index: int, x: Array) -> Array:
        node = self.request.graph.nodes[index]
        key = jax.random.fold_in(self.key, index)
        if self.time is not None:
            return key if node.flags & Flag.SHARED_DRAWS else jax.random.fold_in(key, self.time)
        if node.op == "sample_normal" and self.request.replay_draws and isinstance(x.size, int):
            draws = first_normal_draws(node.blob, x.size)
            return key if draws is None else jnp.asarray(draws, x.dtype).reshape(x.shape)
        return key


def _loop_length(pivot: int, feeds: Values, length: int | None) -> int:
    lengths = {feed.shape[0] for feed in feeds.values()} | (set() if length is None else {length})
    if not lengths:
        raise ValueError(
            f"kann: nothing is fed below the pivot at node {pivot}, so its number of time steps "
            "is unknown. Pass steps=, with one entry per pivot."
        )
    if len(lengths) > 1 or min(lengths) < 1:
        raise ValueError(
            f"kann: the pivot at node {pivot} needs one length of at least 1, but got {lengths}. "
            "Sequences are [time, batch, ...]."
        )
    return lengths.pop()


def _pool_over_time(pivot: int, node: Node, sequence: Array) -> Array:
    if node.op == "avg":
        return ops.reduce_mean(sequence, axis=0)
    if node.op == "max":  # A tie goes to the first step, which `reduce_max` would not do.
        return jnp.take_along_axis(sequence, sequence.argmax(axis=0, keepdims=True), axis=0)[0]
    if node.op == "select":
        (which,) = node.integers
        if not -sequence.shape[0] <= which < sequence.shape[0]:
            raise ValueError(
                f"kann: node {pivot} selects step {which}, of only {sequence.shape[0]} steps."
            )
        return sequence[which]
    return sequence
