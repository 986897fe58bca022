"""Building a config's model, with new weights or with only their shapes."""

import jax
import numpy as np
from flax import nnx

from functional_nn.training.tasks._flat import jit_once
from functional_nn.training.tasks._task import ModelConfig, Task

# What a user's constructor raises under a trace if it computes with concrete arrays.
_NEEDS_VALUES = (jax.errors.JAXTypeError, jax.errors.JAXIndexError)


def initial_model(section: ModelConfig, task: Task, seed: int) -> nnx.Module:
    """A model for ``task``, with random weights."""
    if not isinstance(task, section.tasks):
        able = " or ".join(repr(kind.__struct_config__.tag) for kind in section.tasks)
        raise ValueError(
            f"model.kind = {section.__struct_config__.tag!r} is for {able} tasks, but the data "
            f"section asks for {task.problem}."
        )

    def build(seed: jax.Array) -> tuple[nnx.GraphDef, nnx.State]:
        return nnx.split(section.build(task, nnx.Rngs(jax.random.key(seed))))

    try:
        # One program, where eager initialisers would compile one per weight shape.
        return nnx.merge(*jit_once(build)(np.uint32(seed)))
    except _NEEDS_VALUES:
        return section.build(task, nnx.Rngs(seed))


def abstract_model(section: ModelConfig, task: Task) -> nnx.Module:
    """A model for ``task`` whose arrays are about to be replaced, so may be only shapes."""
    try:
        return nnx.eval_shape(lambda: section.build(task, nnx.Rngs(0)))
    except _NEEDS_VALUES:
        return section.build(task, nnx.Rngs(0))
