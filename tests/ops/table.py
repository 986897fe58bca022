"""The operator table's vocabulary. Each file in ``records/`` lists its family's ``CASES``."""

import dataclasses
import importlib
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import jax
import numpy as np


@dataclasses.dataclass(frozen=True)
class Draw:
    """An operand drawn from a seeded generator. Batches hold several draws."""

    draw: Callable[[np.random.Generator], Any]


def normal(*shape, scale=1.0, mean=0.0, dtype=np.float32):
    return Draw(lambda rng: np.asarray(rng.normal(mean, scale, shape), dtype))


def uniform(*shape, low=0.0, high=1.0, dtype=np.float32):
    return Draw(lambda rng: np.asarray(rng.uniform(low, high, shape), dtype))


def integers(*shape, high, low=0, dtype=np.int32):
    """Integers in ``[low, high)``."""
    return Draw(lambda rng: np.asarray(rng.integers(low, high, shape), dtype))


def booleans(*shape, rate=0.5):
    return Draw(lambda rng: np.asarray(rng.random(shape) < rate))


def key():
    return Draw(lambda rng: jax.random.key(rng.integers(2**31)))


class Sample:
    """The arguments of one call.

    Draws and arrays, at any depth, are operands: they are traced, batched and, if floating-point,
    differentiated. Everything else is passed as it stands.
    """

    def __init__(self, *args, **kwargs):
        self.leaves, self.structure = jax.tree.flatten((args, kwargs))
        self.smooth = True

    def values_only(self):
        """Skips the derivatives, for a sample at a kink or with infinities."""
        self.smooth = False
        return self

    def operands(self, rng):
        drawn = [leaf.draw(rng) if isinstance(leaf, Draw) else leaf for leaf in self.leaves]
        return [leaf for leaf in drawn if isinstance(leaf, np.ndarray | jax.Array)]

    def call(self, function, operands):
        remaining = iter(operands)
        args, kwargs = self.structure.unflatten(
            next(remaining) if isinstance(leaf, Draw | np.ndarray | jax.Array) else leaf
            for leaf in self.leaves
        )
        return function(*args, **kwargs)


@dataclasses.dataclass(frozen=True)
class Rejects:
    """A call that must raise ``error``, with the operator's name and ``match`` in its message."""

    sample: Sample
    error: type[Exception]
    match: str = ""


@dataclasses.dataclass(frozen=True)
class OpCase:
    """One operator's record.

    Attributes:
        op: The public function.
        reference: The same function in NumPy. It receives floating-point operands as float64, and
            its finite differences are the oracle for every derivative.
        samples: Each is checked for its value and gradients. The first also goes through eager
            mode, ``jvp``, second derivatives, ``vmap`` and ``scan``.
        errors: At least one bad call.
        tolerance: The error allowed in a value, relative to the largest in its array. Gradients
            get 10 times as much, and second derivatives 100 times.
    """

    op: Callable
    reference: Callable
    samples: Sequence[Sample]
    errors: Sequence[Rejects]
    tolerance: float = 1e-5

    @property
    def name(self):
        return self.op.__name__


def families():
    """Each records file's name, with its cases."""
    return {
        path.stem: importlib.import_module(f"tests.ops.records.{path.stem}").CASES
        for path in sorted(Path(__file__).with_name("records").glob("*.py"))
    }


def run_once(program, *args):
    """Compiles with little optimisation, since compiling is nearly all of a small test's time."""
    return jax.jit(program, compiler_options={"xla_backend_optimization_level": 0})(*args)
