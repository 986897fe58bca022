"""A KANN graph and its weights, as a Flax module."""

from collections.abc import Mapping, Sequence
from math import prod
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx
from jax import Array
from jax.typing import ArrayLike

from functional_nn import ops
from functional_nn.kann._graph import Graph, Role, Shape
from functional_nn.kann._interpreter import Request, Values, run_sequences, run_step

Feeds = ArrayLike | Mapping[int, ArrayLike]  # One array, or one for each label.
Steps = Sequence[int | None] | None


class Constant(nnx.Variable):
    """A stored value that training leaves alone."""


class Network(nnx.Module):
    """A network from a `.kan` file. `load` makes one.

    Arrays have KANN's layout: ``[batch, features]`` or ``[batch, channels, ...]``, with a leading
    time axis for whatever lies below a recurrent graph's pivot. An example may also be flat.

    Attributes:
        variables: The trainable leaves, by node index.
        constants: The constant leaves, by node index.
        pca: rspamd's ``[network inputs, features]`` projection, or None.
    """

    def __init__(
        self, graph: Graph, weights: Mapping[int, ArrayLike], pca: ArrayLike | None, rngs: nnx.Rngs
    ) -> None:
        self.graph = graph
        self.variables = nnx.data(
            {i: nnx.Param(jnp.array(weights[i])) for i in graph.of_kind("var")}
        )
        self.constants = nnx.data(
            {i: Constant(jnp.array(weights[i])) for i in graph.of_kind("const")}
        )
        self.pca = nnx.data(None if pca is None else Constant(jnp.array(pca)))
        is_random = graph.of_kind("dropout") or graph.of_kind("sample_normal")
        self.rngs = nnx.data(rngs["dropout"].fork() if is_random else None)
        self.deterministic = True  # `train()` and `eval()` set this.

    @property
    def input_shape(self) -> Shape:
        """The shape of one example, at one time step, of a network with one input."""
        return self._example_shape(self.graph.find(Role.INPUT, None))

    @property
    def is_recurrent(self) -> bool:
        """Whether the network takes sequences."""
        return bool(self.graph.loops)

    def __call__(
        self, x: Feeds, *, label: int | None = None, steps: Steps = None, key: Array | None = None
    ) -> Array:
        """The network's output.

        Args:
            x: The input, or a mapping from label to input if there are several. A lone input may
                lack its batch axis, as it does under `vmap`.
            label: Which output, if there are several.
            steps: The number of time steps of each pivot. Needed only where no feed gives it.
            key: The source of random draws. By default they come from the module's own stream in
                training mode, and are the same on every call in evaluation mode.
        """
        output = self.graph.find(Role.OUTPUT, label)
        return self.evaluate(x, node=output, steps=steps, key=key)

    def cost(
        self,
        x: Feeds,
        y: Feeds | None = None,
        *,
        label: int | None = None,
        steps: Steps = None,
        key: Array | None = None,
    ) -> Array:
        """The network's own cost for targets ``y``: a scalar, the mean over the batch."""
        return self.evaluate(x, y, node=self.graph.find(Role.COST, label), steps=steps, key=key)

    def evaluate(
        self,
        x: Feeds | None = None,
        y: Feeds | None = None,
        *,
        node: int,
        given: Mapping[int, ArrayLike] | None = None,
        steps: Steps = None,
        key: Array | None = None,
    ) -> Array:
        """The value of any node, computing only what it depends on.

        Args:
            x: The inputs, as for a call.
            y: The targets, likewise.
            node: The node's index, from `find` or `summary`.
            given: Values that stand in for nodes, by index: an autoencoder's code, for example.
            steps: As for a call.
            key: As for a call.
        """
        graph = self.graph
        request = self._request(node, key, steps)
        fed = self._by_node(Role.TARGET, y) | self._by_node(Role.INPUT, x) | dict(given or {})
        arrays = self._as_arrays(fed)
        leading = {index: 1 + graph.is_sequence(index) for index in arrays}
        is_single = bool(arrays) and all(
            self._lacks_batch(index, array.shape[leading[index] - 1 :])
            for index, array in arrays.items()
        )
        if is_single:
            arrays = {i: jnp.expand_dims(array, leading[i] - 1) for i, array in arrays.items()}
        value = run_sequences(request, self.weights(), self._fit(arrays, leading), self._key(key))
        batch_axis = int(graph.is_sequence(node))
        if is_single and value.shape[batch_axis : batch_axis + 1] == (1,):
            return value.squeeze(batch_axis)
        return value

    def step(
        self,
        x: Feeds,
        state: Mapping[int, Array] | None = None,
        *,
        label: int | None = None,
        key: Array | None = None,
    ) -> tuple[Array, Values]:
        """One time step of a recurrent network: its output, and the state to pass to the next.

        ``x`` has no time axis, and ``state=None`` starts a sequence. As in KANN, a pivot sees
        only the current step, so nothing is pooled.
        """
        request = self._request(self.graph.find(Role.OUTPUT, label), key, None)
        arrays = self._as_arrays(self._by_node(Role.INPUT, x))
        given = self._fit(arrays, dict.fromkeys(arrays, 1)) | dict(state or {})
        return run_step(request, self.weights(), given, self._key(key))

    def find(self, label: int) -> int:
        """The index of the node with this label."""
        return self.graph.find(None, label)

    def summary(self) -> str:
        """The graph, one node a line, and the number of weights."""
        graph = self.graph
        var, const = (
            sum(prod(graph.shapes[i]) for i in graph.of_kind(k)) for k in ("var", "const")
        )
        pca = "" if self.pca is None else f", after PCA of {self.pca.shape[1]} features"
        return f"{graph.describe()}\n{var:,} variables and {const:,} constants{pca}"

    def set_view(self, deterministic: bool | None = None) -> None:
        """Lets ``nnx.view`` switch the mode."""
        if deterministic is not None:
            self.deterministic = deterministic

    def weights(self) -> Values:
        """The variables and constants, by node index."""
        return {index: leaf[...] for index, leaf in (self.variables | self.constants).items()}

    def _as_arrays(self, values: Mapping[int, ArrayLike]) -> Values:
        dtype = next((leaf.dtype for leaf in self.variables.values()), jnp.float32)
        return {self._checked_index(i): jnp.asarray(value, dtype) for i, value in values.items()}

    def _key(self, key: Array | None) -> Array:
        if key is not None:
            return key
        return jax.random.key(0) if self.deterministic or self.rngs is None else self.rngs()

    def _request(self, node: int, key: Array | None, steps: Steps) -> Request:
        if steps is not None and len(steps) != len(self.graph.loops):
            raise ValueError(
                f"kann: steps={steps} needs one entry a pivot, so {len(self.graph.loops)} in all."
            )
        return Request(
            self.graph,
            self._checked_index(node),
            training=not self.deterministic,
            replay_draws=self.deterministic and key is None,
            steps=tuple(steps or ()),
        )

    def _checked_index(self, index: int) -> int:
        if not 0 <= index < len(self.graph.nodes):
            raise IndexError(f"kann: there is no node {index} among {len(self.graph.nodes)} nodes.")
        return index

    def _by_node(self, role: Role, feeds: Feeds | None) -> dict[int, Any]:
        if feeds is None:
            return {}
        by_label: Mapping[Any, Any] = feeds if isinstance(feeds, Mapping) else {None: feeds}
        return {self.graph.find(role, label): value for label, value in by_label.items()}

    def _projection(self, index: int) -> Constant | None:
        return self.pca if self.graph.nodes[index].roles & Role.INPUT else None

    def _example_shape(self, index: int) -> Shape:
        pca = self._projection(index)
        return (self.graph.shapes[index] if pca is None else pca.shape)[1:]

    def _has_batch(self, index: int) -> bool:
        node = self.graph.nodes[index]
        return self.graph.shapes[index][:1] == (1,) and node.kind not in ("var", "const")

    def _lacks_batch(self, index: int, shape: Shape) -> bool:
        example = self._example_shape(index)
        return self._has_batch(index) and shape == example and shape[1:] != (prod(example),)

    def _fit(self, arrays: Values, leading: Mapping[int, int]) -> Values:
        """The arrays in their nodes' shapes, after ``leading`` time and batch axes."""
        fitted, batches = dict(arrays), set()
        for index, array in arrays.items():
            if not self._has_batch(index):
                continue
            example, axes = self._example_shape(index), leading[index]
            if array.ndim < axes or array.shape[axes:] not in (example, (prod(example),)):
                wanted = ", ".join(map(str, ("time", "batch")[-axes:] + example))
                raise ValueError(
                    f"kann: node {index} takes [{wanted}], but got shape {array.shape}."
                    + (" Channels come first in KANN." if len(example) > 1 else "")
                )
            if (pca := self._projection(index)) is not None:
                array = ops.dense(array, pca[...].T)
            fitted[index] = array.reshape(*array.shape[:axes], *self.graph.shapes[index][1:])
            batches.add(array.shape[axes - 1])
        if len(batches) > 1:
            raise ValueError(f"kann: the arrays given have different batch sizes, {batches}.")
        return fitted
