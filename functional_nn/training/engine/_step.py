"""The compiled training step and evaluation, and the state that they carry."""

import math
from collections.abc import Callable, Mapping
from contextlib import nullcontext
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import Array

from functional_nn import optimizers
from functional_nn.data import Slot, Source, plan_epoch
from functional_nn.training.config._config import TrainConfig
from functional_nn.training.engine._devices import Devices
from functional_nn.training.tasks._flat import Arrays, FlatModel, jit_once, to_host
from functional_nn.training.tasks._task import Measure, Task

# Each metric's total and count.
Sums = dict[str, list[float]]


def _sums(measures: Mapping[str, Measure], counts: Array) -> dict[str, Array]:
    """Each metric's total and count over the rows that count."""
    sums = {}
    for name, measure in measures.items():
        pair = measure if isinstance(measure, tuple) else (measure, jnp.ones_like(measure))
        if pair[0].shape != counts.shape:
            raise ValueError(f"{name} has shape {pair[0].shape}, but needs one value per example.")
        sums[name] = jnp.stack([jnp.where(counts, x, 0).sum(dtype=float) for x in pair])
    return sums


def _loss_count(sums: Mapping[str, Array]) -> Array:
    return jnp.maximum(sums["loss"][1], 1)


def _saved_name(path: tuple[Any, ...]) -> str:
    """Such as ``optimizer/mu/fc.bias``, whatever tuples this release of optax nests it in.

    The step counts of a chain's parts are equal, and so can share a name.
    """
    named = tuple(part for part in path if not isinstance(part, jax.tree_util.SequenceKey))
    return jax.tree_util.keystr(named, simple=True, separator="/")


def accumulate(sums: Sums, batch_sums: Mapping[str, Array]) -> None:
    """Adds a batch's sums to ``sums``, in double precision."""
    for name, pair in batch_sums.items():
        total, count = np.asarray(pair).tolist()
        before = sums.get(name, (0.0, 0.0))
        sums[name] = [before[0] + total, before[1] + count]


def means(task: Task, sums: Sums) -> dict[str, float]:
    """The metrics to record, loss first."""
    names = sorted(sums, key=lambda name: name != "loss")
    return task.summarize({name: sums[name][0] / sums[name][1] for name in names if sums[name][1]})


class Stepper:
    """Holds the weights and the optimizer's state on the devices, and updates them in place."""

    _leaves: list[Array]

    def __init__(
        self,
        flat: FlatModel,
        weights: Arrays,
        task: Task,
        optimizer: optax.GradientTransformation,
        settings: TrainConfig,
        devices: Devices,
    ) -> None:
        self._flat, self._task, self._optimizer = flat, task, optimizer
        self._average, self._precision, self._devices = (
            settings.average,
            settings.precision,
            devices,
        )
        parameters = {name: weights[name] for name in flat.learning_names}
        state = {"weights": weights, "optimizer": jit_once(optimizer.init)(parameters)}
        if self._average:
            state |= {"average": weights, "averaged_steps": np.int32(0)}
        leaves, self._tree = jax.tree.flatten_with_path(state)
        self._names = [_saved_name(path) for path, _ in leaves]
        self.restore(dict(zip(self._names, (leaf for _, leaf in leaves), strict=True)))
        self._step = devices.jit(self._update, donate=True, mixes_rows=flat.has_batch_statistics)

    def step(self, source: Source, slot: Slot) -> dict[str, Array]:
        """Starts one update, and returns the batch's metric sums without waiting for them."""
        self._leaves, sums = self._step(self._leaves, self._devices.load(source, slot), slot.size)
        return sums

    def weights(self) -> Arrays:
        """The weights to evaluate. They are valid until the next step."""
        return jax.tree.unflatten(self._tree, self._leaves)[
            "average" if self._average else "weights"
        ]

    def snapshot(self) -> dict[str, np.ndarray]:
        """A copy of the whole state."""
        return to_host(dict(zip(self._names, self._leaves, strict=True)))

    def restore(self, snapshot: Mapping[str, Any]) -> None:
        """Continues from a :meth:`snapshot`."""
        self._leaves = self._devices.replicate([np.array(snapshot[name]) for name in self._names])

    def _update(self, leaves: list[Array], batch: dict[str, Array]) -> tuple[list[Array], Any]:
        state = jax.tree.unflatten(self._tree, leaves)
        weights = state["weights"]
        parameters = {name: weights[name] for name in self._flat.learning_names}
        others = {name: array for name, array in weights.items() if name not in parameters}
        if self._devices.count > 1 and self._flat.can_split_batches:
            summed = self._devices.sum_of_shares(partial(self._gradients, of_mean=False))
            (gradients, sums), others = summed(parameters, others, batch)
            gradients = jax.tree.map(lambda x: x / _loss_count(sums), gradients)
        else:
            (gradients, sums), others = self._gradients(parameters, others, batch, of_mean=True)
        parameters, state["optimizer"] = optimizers.step(
            self._optimizer, gradients, state["optimizer"], parameters
        )
        state["weights"] = others | parameters
        if self._average:
            steps = state["averaged_steps"] = state["averaged_steps"] + 1
            # A short memory at first, so that the random initial weights are soon forgotten.
            decay = jnp.minimum(self._average, steps / (steps + 9))

            def blend(old: Array, new: Array) -> Array:
                if not jnp.issubdtype(new.dtype, jnp.floating):
                    return new
                return (new + decay * (old - new)).astype(new.dtype)

            for name in state["weights"].keys() - self._flat.frozen_names:
                state["average"][name] = blend(state["average"][name], state["weights"][name])
        return jax.tree.leaves(state), sums

    def _gradients(
        self, parameters: Arrays, others: Arrays, batch: dict[str, Array], *, of_mean: bool
    ) -> tuple[tuple[Arrays, Any], Arrays]:
        """The loss's gradients with the metric sums, and the state that is not a parameter."""

        def loss(parameters: Arrays) -> tuple[Array, Any]:
            model = self._flat.model(others | parameters, training=True)
            sums = _sums(self._task.measure(model, batch, training=True), batch["counts"])
            arrays, total = self._flat.arrays(model), sums["loss"][0]
            updated = {name: arrays[name] for name in others}
            return total / _loss_count(sums) if of_mean else total, (sums, updated)

        # JAX's own "float32" means the highest precision, which would rule out Winograd.
        is_narrow = self._precision != "float32"
        with jax.default_matmul_precision(self._precision) if is_narrow else nullcontext():
            gradients, (sums, updated) = jax.grad(loss, has_aux=True)(parameters)
        return (gradients, sums), updated


class Evaluator:
    """Measures a model on a whole split, in which every example counts once."""

    def __init__(self, flat: FlatModel, task: Task, batch_size: int, devices: Devices) -> None:
        def measure(weights: Arrays, batch: dict[str, Array]) -> Any:
            measures = dict(task.measure(flat.model(weights), batch, training=False))
            predictions = measures.pop("prediction", None)
            return _sums(measures, batch["counts"]), predictions

        self._task, self._batch_size, self._devices = task, batch_size, devices
        self._measure = devices.jit(measure)

    def __call__(
        self, weights: Arrays, source: Source, on_batch: Callable[[float], None] | None = None
    ) -> tuple[dict[str, float], Any]:
        """The metrics, and the task's predictions in the order of ``source``."""
        sums: Sums = {}
        rows, predictions = [], []
        slots = plan_epoch(source, self._batch_size)
        for done, slot in enumerate(slots, 1):
            batch = self._devices.load(source, slot)
            batch_sums, predicted = self._measure(weights, batch, slot.size)
            accumulate(sums, batch_sums)
            if predicted is not None:
                rows.append(slot.rows)
                predictions.append(predicted)
            if on_batch:
                on_batch(done / len(slots))
        metrics = means(self._task, sums)
        if not rows:
            return metrics, None
        order = np.argsort(np.concatenate(rows))

        def join(*batches: Array) -> np.ndarray:
            parts = zip(batches, rows, strict=True)
            return np.concatenate([np.asarray(part)[: len(own)] for part, own in parts])[order]

        ordered = jax.tree.map(join, *predictions)
        is_sound = math.isfinite(metrics["loss"])
        return metrics | (self._task.score(ordered) if is_sound else {}), ordered
