"""The compiled training step and evaluation, and the state that they carry."""

import math
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import Array

from functional_nn import optimizers
from functional_nn.data import Slot, Source
from functional_nn.training.config._config import TrainConfig
from functional_nn.training.engine._devices import Devices
from functional_nn.training.tasks._flat import (
    Arrays,
    FlatModel,
    data_as_key,
    jit_once,
    key_as_data,
    to_host,
)
from functional_nn.training.tasks._task import Measure, Task, products_in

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


def _saved_name(path: tuple[Any, ...], *, whole: bool) -> str:
    """Such as ``optimizer/mu/fc.bias``, whatever tuples this release of optax nests it in.

    In a config's optimizer, only the step counts of a chain's parts share a name, and are equal.
    Any other needs the ``whole`` path.
    """
    named = tuple(p for p in path if whole or not isinstance(p, jax.tree_util.SequenceKey))
    return jax.tree_util.keystr(named, simple=True, separator="/")


def _fitted(task: Task, slot: Slot) -> Slot:
    """Without its padding, if that would change what the task measures."""
    return slot._replace(size=len(slot.rows)) if task.mixes_rows else slot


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
        *,
        any_optimizer: bool = False,
    ) -> None:
        self._flat, self._task, self._optimizer = flat, task, optimizer
        self._average, self._precision, self._devices = (
            settings.average,
            settings.precision,
            devices,
        )
        parameters = {name: weights[name] for name in flat.learning_names}
        self._optimizer_types = jax.eval_shape(optimizer.init, parameters)
        # An optimizer's random keys, like the model's, travel as their data.
        start = jit_once(lambda parameters: jax.tree.map(key_as_data, optimizer.init(parameters)))
        state = {"weights": weights, "optimizer": start(parameters)}
        if self._average:
            state |= {"average": weights, "averaged_steps": np.int32(0)}
        leaves, self._tree = jax.tree.flatten_with_path(state)
        self._names = [_saved_name(path, whole=any_optimizer) for path, _ in leaves]
        self.restore(dict(zip(self._names, (leaf for _, leaf in leaves), strict=True)))
        mixes_rows = flat.has_batch_statistics or task.mixes_rows
        self._step = devices.jit(self._update, donate=True, mixes_rows=mixes_rows)

    def step(self, source: Source, slot: Slot) -> dict[str, Array]:
        """Starts one update, and returns the batch's metric sums without waiting for them."""
        slot = _fitted(self._task, slot)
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
        if self._devices.count > 1 and self._flat.can_split_batches and not self._task.mixes_rows:
            summed = self._devices.sum_of_shares(partial(self._gradients, of_mean=False))
            (gradients, sums), others = summed(parameters, others, batch)
            gradients = jax.tree.map(lambda x: x / _loss_count(sums), gradients)
        else:
            (gradients, sums), others = self._gradients(parameters, others, batch, of_mean=True)

        def loss_at(parameters: Arrays) -> Array:
            return self._loss(parameters, others, batch, of_mean=True)[0]

        before = jax.tree.map(data_as_key, state["optimizer"], self._optimizer_types)
        # For the transformations that follow the loss, or search along a line.
        extra = {
            "value": sums["loss"][0] / _loss_count(sums),
            "grad": gradients,
            "value_fn": loss_at,
        }
        parameters, after = optimizers.step(self._optimizer, gradients, before, parameters, **extra)
        state["optimizer"] = jax.tree.map(key_as_data, after)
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
        loss = partial(self._loss, others=others, batch=batch, of_mean=of_mean)
        with products_in(self._precision):
            gradients, (sums, updated) = jax.grad(loss, has_aux=True)(parameters)
        return (gradients, sums), updated

    def _loss(
        self, parameters: Arrays, others: Arrays, batch: dict[str, Array], *, of_mean: bool
    ) -> tuple[Array, Any]:
        model = self._flat.model(others | parameters, training=True)
        sums = _sums(self._task.measure(model, batch, training=True), batch["counts"])
        arrays, total = self._flat.arrays(model), sums["loss"][0]
        updated = {name: arrays[name] for name in others}
        return total / _loss_count(sums) if of_mean else total, (sums, updated)


def measure_batch(task: Task, model: Any, batch: dict[str, Array]) -> tuple[Any, Any]:
    """A held-out batch's metric sums, and its predictions if the task has any."""
    measures = dict(task.measure(model, batch, training=False))
    predictions = measures.pop("prediction", None)
    return _sums(measures, batch["counts"]), predictions


class Evaluator:
    """Measures a model on a whole split, in which every example counts once."""

    def __init__(self, task: Task, batch_size: int, devices: Devices) -> None:
        self._task, self._batch_size, self._devices = task, batch_size, devices

    def compile(self, flat: FlatModel) -> Callable[..., Any]:
        """:func:`measure_batch` as a function of the weights, a batch and its size."""

        def measure(weights: Arrays, batch: dict[str, Array]) -> Any:
            return measure_batch(self._task, flat.model(weights), batch)

        return self._devices.jit(measure, mixes_rows=self._task.mixes_rows)

    def __call__(
        self,
        measure: Callable[[Any, int], Any],
        source: Source,
        on_batch: Callable[[float], None] | None = None,
    ) -> tuple[dict[str, float], Any]:
        """The metrics, and the task's predictions in the order of ``source``."""
        sums: Sums = {}
        rows, predictions, done = [], [], 0
        for part, planned in source.batches(self._batch_size):
            slot = _fitted(self._task, planned)
            batch_sums, predicted = measure(self._devices.load(part, slot), slot.size)
            accumulate(sums, batch_sums)
            if predicted is not None:
                rows.append(slot.rows)
                predictions.append(predicted)
            if on_batch and source.examples:
                on_batch((done := done + len(slot.rows)) / len(source))
        if not sums["loss"][1]:
            raise ValueError("No target in the held-out data counts towards the loss.")
        metrics = means(self._task, sums)
        if not rows:
            return metrics, None
        order = np.argsort(np.concatenate(rows))

        def join(*batches: Array) -> np.ndarray:
            parts = zip(batches, rows, strict=True)
            by_row = np.concatenate([np.asarray(part)[: len(own)] for part, own in parts])[order]
            return source.by_example(by_row)

        ordered = jax.tree.map(join, *predictions)
        is_sound = math.isfinite(metrics["loss"])
        return metrics | (self._task.score(ordered) if is_sound else {}), ordered
