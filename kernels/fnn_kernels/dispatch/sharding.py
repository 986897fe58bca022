"""Lets each device of a sharded ``jit`` run a kernel on its own examples.

XLA cannot see inside a custom call. Left alone, it gathers the whole batch onto every device.
"""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np
from jax import Array, lax
from jax.experimental.custom_partitioning import custom_partitioning
from jax.sharding import NamedSharding, PartitionSpec

Axes = Sequence[int | None]


def devices_request() -> Any:
    """A primitive parameter that makes JAX supply the devices when it lowers the primitive.

    ``custom_partitioning`` needs them, and JAX passes them only to a program in which it finds one,
    searching the jaxprs among the parameters. Ours is not created until lowering.
    """
    return _partitioned_identity() if jax.device_count() > 1 else None


@functools.cache
def _partitioned_identity() -> Any:
    return jax.make_jaxpr(partitioned(lambda x: [x], [0], [0]))(np.zeros(1, np.float32))


def spans_devices(axis_context: Any) -> bool:
    """Whether XLA will spread the program being lowered over several devices."""
    return getattr(axis_context, "num_devices", 1) > 1


def _batch_mesh_axes(types: Sequence[Any], axes: Axes) -> Any:
    """The mesh axes over which the examples are spread, if any."""
    specs = (
        x.sharding.spec[axis]
        for x, axis in zip(types, axes, strict=True)
        if axis is not None and axis < len(getattr(x.sharding, "spec", ()))
    )
    return next((spec for spec in specs if spec is not None), None)


def _place(mesh: Any, mesh_axes: Any, axis: int | None) -> NamedSharding:
    return NamedSharding(
        mesh, PartitionSpec(*(() if axis is None else (*[None] * axis, mesh_axes)))
    )


def run_with_types(
    function: Callable[..., Sequence[Array]], arrays: Sequence[Array], axes_in: Axes, axes_out: Axes
) -> Sequence[Array]:
    """Calls ``function``. Under explicit mesh axes, its results are sharded as the examples are."""
    types = [jax.typeof(x) for x in arrays]
    mesh = next((x.sharding.mesh for x in types if any(x.sharding.spec)), None)
    if mesh is None:
        return function(*arrays)
    places = [_place(mesh, _batch_mesh_axes(types, axes_in), axis) for axis in axes_out]
    return jax.sharding.auto_axes(lambda *xs: list(function(*xs)), out_sharding=places)(*arrays)


def partitioned(
    function: Callable[..., list[Array]], axes_in: Axes, axes_out: Axes
) -> Callable[..., list[Array]]:
    """``function``, cut along its batch axes. Results with no such axis are summed over devices."""

    def rule(mesh: Any, inputs: Sequence[Any], results: Sequence[Any]) -> tuple[str, Any]:
        def factors(prefix: str, types: Sequence[Any], axes: Axes) -> list[list[str]]:
            return [
                ["batch" if dim == axis else f"{prefix}{i}_{dim}" for dim in range(each.rank)]
                for i, (each, axis) in enumerate(zip(types, axes, strict=True))
            ]

        sides = factors("x", inputs, axes_in), factors("y", results, axes_out)
        whole = [name for side in sides for names in side for name in names if name != "batch"]
        text = " -> ".join(", ".join(" ".join(names) for names in side) for side in sides)
        return text, {"need_replication_factors": tuple(whole)}

    def partition(mesh: Any, inputs: Sequence[Any], results: Sequence[Any]) -> tuple[Any, ...]:
        mesh_axes = _batch_mesh_axes(inputs, axes_in)
        names = [mesh_axes] if isinstance(mesh_axes, str) else mesh_axes or ()
        shards = math.prod(mesh.shape[name] for name in names)
        batches = (
            x.shape[axis] for x, axis in zip(inputs, axes_in, strict=True) if axis is not None
        )
        if any(batch % shards for batch in batches):
            mesh_axes = None  # XLA would pad the last shard, and the padding would join the sums.

        def place(axis: int | None) -> NamedSharding:
            return _place(mesh, mesh_axes, axis)

        def on_device(*arrays: Array) -> list[Array]:
            # Under the caller's explicit mesh, JAX would add constraints that a shard cannot hold.
            with jax.sharding.use_abstract_mesh(jax.sharding.AbstractMesh((), ())):
                return [
                    lax.psum(y, mesh_axes) if axis is None and mesh_axes else y
                    for y, axis in zip(function(*arrays), axes_out, strict=True)
                ]

        return mesh, on_device, list(map(place, axes_out)), tuple(map(place, axes_in))

    inner = jax.jit(function)  # Keeps the function's constants inside, where they are allowed.
    wrapped = custom_partitioning(lambda *arrays: inner(*arrays))
    wrapped.def_partition(partition, sharding_rule=rule)
    return wrapped
