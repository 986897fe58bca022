"""JAX's random numbers, such as a stock dropout's mask, in one pass and with the same bits."""

import math
from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from fnn_kernels.compiler import fuse, fusible
from fnn_kernels.pointwise.threefry import random_bits
from jax import Array

from functional_nn.rewrite import _jaxprs as jaxprs
from functional_nn.rewrite._chains import is_large
from functional_nn.rewrite._graph import Equation, Graph

# What `jax.random.uniform` and `bernoulli` do with the bits.
_STEPS = ("shift_right_logical", "or", "bitcast_convert_type", "sub", "mul", "add", "max", "lt")


class Draw(NamedTuple):
    """An equation that makes random bits, and those that go on from them with ``numbers``."""

    bits: Equation
    steps: list[Equation]
    numbers: list[Any]

    @property
    def result(self) -> Any:
        return (self.steps or [self.bits])[-1].outvars[0]

    def compute(self, operands: Sequence[Array], _: Any) -> list[Array]:
        """The result, from the keys and the numbers."""
        keys, *numbers = operands
        words = jax.random.key_data(keys).reshape(-1, 2)
        formula = partial(_random_draws, draw=self)
        y = fuse(formula)(words[:, :1], words[:, 1:], *(x.reshape(1, 1) for x in numbers))
        return [y.reshape(self.result.aval.shape)]


def _random_draws(first: Array, second: Array, *numbers: Array, draw: Draw) -> Array:
    """``[keys, draws]``, from ``[keys, 1]`` words."""
    position = jnp.arange(math.prod(draw.bits.params["shape"]), dtype=jnp.uint32)
    values = dict(zip(draw.numbers, numbers, strict=True))
    values[draw.bits.outvars[0]] = random_bits(first, second, position[None])
    return jaxprs.run_equations(draw.steps, values, [draw.result])[0]


def draws_of(graph: Graph) -> Iterator[Draw]:
    """The large draws from JAX's default generator."""
    for bits in filter(_is_default_generator, graph.equations):
        draw = Draw(bits, [], [])
        while (step := graph.only_reader(draw.result, *_STEPS)) and fusible(step):
            others = [x for x in jaxprs.variables(step.invars) if x is not draw.result]
            is_reshaped = step.outvars[0].aval.shape != draw.result.aval.shape
            if is_reshaped or any(x.aval.size != 1 for x in others):
                break
            draw = Draw(bits, [*draw.steps, step], jaxprs.variables([*draw.numbers, *others]))
        yield draw


def _is_default_generator(equation: Equation) -> bool:
    if equation.primitive.name != "random_bits" or not is_large(equation.outvars[0]):
        return False
    is_threefry = str(equation.invars[0].aval.dtype) == "key<fry>"
    with equation.ctx.manager:
        is_by_position = jax.threefry_partitionable.value
    return is_threefry and is_by_position and equation.params["bit_width"] == 32
