"""A KANN graph and its weights, as a Flax module."""

from collections.abc import Mapping, Sequence
from math import prod
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax import Array
from jax.typing import ArrayLike

from functional_nn.kann._feeds import Feeder, Values
from functional_nn.kann._graph import Graph, Role, Shape
from functional_nn.kann._interpreter import Request, run_sequences, run_step
from functional_nn.kann._rspamd import NormStats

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
        self,
        graph: Graph,
        weights: Mapping[int, np.ndarray],
        pca: np.ndarray | None,
        norm_stats: NormStats | None,
        rngs: nnx.Rngs,
    ) -> None:
        def constant(values: Any) -> Constant:
            return Constant(jax.device_put(np.array(values, np.float32)))

        self.graph = graph
        self.variables = nnx.data(
            {i: nnx.Param(jax.device_put(np.array(weights[i]))) for i in graph.of_kind("var")}
        )
        self.constants = nnx.data({i: constant(weights[i]) for i in graph.of_kind("const")})
        self.pca = nnx.data(None if pca is None else constant(pca))
        self.unit_length = norm_stats is not None and norm_stats.mode == "unit"
        self.mean_and_std = nnx.data(
            constant([norm_stats.mean, norm_stats.std])
            if norm_stats and norm_stats.mode == "zscore"
            else None
        )
        is_random = graph.of_kind("dropout") or graph.of_kind("sample_normal")
        self.rngs = nnx.data(rngs["dropout"].fork() if is_random else None)
        self.deterministic = True  # `train()` and `eval()` set this.

    @property
    def input_shape(self) -> Shape:
        """The shape of one example, at one time step, of a network with one input."""
        return self._feeder().example_shape(self.graph.find(Role.INPUT, None))

    @property
    def norm_stats(self) -> NormStats | None:
        """How rspamd normalises the features before any projection, if it does."""
        if self.mean_and_std is not None:
            return NormStats("zscore", *np.asarray(self.mean_and_std[...]).tolist())
        return NormStats("unit") if self.unit_length else None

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
        request = self._request(node, key, steps)
        fed = self._by_node(Role.TARGET, y) | self._by_node(Role.INPUT, x) | dict(given or {})
        arrays = self._as_arrays(fed)
        return run_sequences(request, self._feeder(), self.weights(), arrays, self._key(key))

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
        feeder, weights = self._feeder(), self.weights()
        return run_step(request, feeder, weights, arrays, dict(state or {}), self._key(key))

    def find(self, label: int) -> int:
        """The index of the node with this label."""
        return self.graph.find(None, label)

    def summary(self) -> str:
        """The graph, one node a line, and the number of weights."""
        graph = self.graph
        var, const = (
            sum(prod(graph.shapes[i]) for i in graph.of_kind(k)) for k in ("var", "const")
        )
        before = [f"{stats.mode} normalisation"] if (stats := self.norm_stats) else []
        before += [] if self.pca is None else [f"PCA of {self.pca.shape[1]} features"]
        after = f", after {' and '.join(before)}" if before else ""
        return f"{graph.describe()}\n{var:,} variables and {const:,} constants{after}"

    def set_view(self, deterministic: bool | None = None) -> None:
        """Lets ``nnx.view`` switch the mode."""
        if deterministic is not None:
            self.deterministic = deterministic

    def weights(self) -> Values:
        """The variables and constants, by node index."""
        leaves = self.variables | self.constants
        return {index: leaf.get_value() for index, leaf in leaves.items()}

    def _feeder(self) -> Feeder:
        arrays = (x if x is None else x.get_value() for x in (self.mean_and_std, self.pca))
        return Feeder(self.graph, self.unit_length, *arrays)

    def _as_arrays(self, values: Mapping[int, ArrayLike]) -> Values:
        dtype = next((leaf.dtype for leaf in self.variables.values()), jnp.float32)
        return {self._checked_index(i): _as_array(value, dtype) for i, value in values.items()}

    def _key(self, key: Array | None) -> Array | None:
        return self.rngs() if key is None and self.rngs and not self.deterministic else key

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


def _as_array(value: Any, dtype: Any) -> Any:
    # `jit` moves a NumPy array to the device several times faster than `jnp.asarray` does.
    if isinstance(value, np.ndarray | Array):
        return value if value.dtype == dtype else value.astype(dtype)
    return jnp.asarray(value, dtype)
