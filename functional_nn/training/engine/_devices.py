"""Data parallelism: every device holds the whole model and a share of each batch."""

from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import numpy as np
from jax.experimental import multihost_utils
from jax.flatten_util import ravel_pytree
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from functional_nn.data import Slot, Source


class Devices:
    """The devices of every process in the run, or with ``alone`` just one of this process's."""

    def __init__(self, *, alone: bool = False) -> None:
        devices = jax.local_devices()[:1] if alone else jax.devices()
        devices = sorted(devices, key=lambda device: device.process_index)
        self.count = len(devices)
        self.processes = 1 if alone else jax.process_count()
        self.writes = alone or jax.process_index() == 0
        self._own = [i for i, device in enumerate(devices) if device in jax.local_devices()]
        mesh = Mesh(np.array(devices), ("batch",))
        self._everywhere = NamedSharding(mesh, PartitionSpec())
        self._by_row = NamedSharding(mesh, PartitionSpec("batch"))

    def replicate(self, arrays: list[np.ndarray]) -> list[jax.Array]:
        """Arrays that every process has the same copy of, placed on all the devices."""
        if self.count == 1:
            return jax.device_put(arrays)
        return [
            jax.make_array_from_callback(a.shape, self._everywhere, a.__getitem__) for a in arrays
        ]

    def load(self, source: Source, slot: Slot) -> dict[str, Any]:
        """A batch, filled up to a multiple of the devices. This process reads only its rows."""
        if self.count == 1:
            return slot.load(source)
        share = -(-slot.size // self.count)
        positions = np.arange(self._own[0] * share, (self._own[-1] + 1) * share)

        def spread(rows: np.ndarray) -> jax.Array:
            shape = (share * self.count, *rows.shape[1:])
            return jax.make_array_from_process_local_data(self._by_row, rows, shape)

        return jax.tree.map(spread, slot.load(source, positions))

    def jit(
        self, function: Callable[[Any, Any], Any], *, donate: bool = False, mixes_rows: bool = False
    ) -> Any:
        """Compiles ``function(state, batch)`` to take ``size`` too, replicating results.

        If it ``mixes_rows``, as batch norm does, rows that only even out the devices are dropped.
        What is left cannot be shared out evenly, so each device then computes all of it.
        """

        def call(state: Any, batch: dict[str, Any], size: int) -> Any:
            if mixes_rows and size % self.count:
                batch = jax.lax.with_sharding_constraint(batch, self._everywhere)
                batch = jax.tree.map(lambda rows: rows[:size], batch)
                batch = jax.lax.with_sharding_constraint(batch, self._everywhere)
            return function(state, batch)

        jit = partial(jax.jit, static_argnums=2, donate_argnums=(0,) if donate else ())
        return jit(call) if self.count == 1 else jit(call, out_shardings=self._everywhere)

    def sum_of_shares(self, function: Callable[..., tuple[Any, Any]]) -> Callable[..., Any]:
        """Runs ``function(parameters, state, batch)`` on each device's rows alone.

        The first of its two results is summed over the devices, and the second must be the same on
        all. Left to itself, XLA sums each array apart, and on a CPU each sum costs milliseconds.
        """

        def run(parameters: Any, state: Any, batch: dict[str, Any]) -> tuple[Any, Any]:
            # Or else `grad` would sum each gradient over the devices itself.
            parameters = jax.lax.pcast(parameters, "batch", to="varying")
            parts, same = function(parameters, state, batch)
            joined, separate = ravel_pytree(parts)
            return separate(jax.lax.psum(joined, "batch")), same

        whole, by_row = self._everywhere.spec, self._by_row.spec
        mesh = self._by_row.mesh
        return jax.shard_map(run, mesh=mesh, in_specs=(whole, whole, by_row), out_specs=whole)

    def share(self, content: bytes) -> bytes:
        """The writing process's ``content``, in every process. They need no common disk."""
        if self.processes == 1:
            return content
        # In two parts, since JAX's integers have 32 bits.
        parts = multihost_utils.broadcast_one_to_all(np.array(divmod(len(content), 2**20)))
        size = int(parts[0]) * 2**20 + int(parts[1])
        if not size:
            return b""
        buffer = np.frombuffer(content if self.writes else bytes(size), np.uint8)
        return multihost_utils.broadcast_one_to_all(buffer).astype(np.uint8).tobytes()
