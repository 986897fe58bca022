"""Decides which equations of a finished program run on which kernels, and runs it that way."""

import dataclasses
import graphlib
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from fnn_kernels.compiler import compile_pallas_call
from jax import Array
from jax.extend.core import ClosedJaxpr, Literal

from functional_nn.rewrite import _jaxprs as jaxprs
from functional_nn.rewrite._attention import with_attention
from functional_nn.rewrite._chains import Chains
from functional_nn.rewrite._channels import with_channels_last
from functional_nn.rewrite._draws import draws_of
from functional_nn.rewrite._graph import Equation, Graph
from functional_nn.rewrite._lax_kernels import REPLACEMENTS, on_kernels
from functional_nn.rewrite._one_hots import with_one_hots
from functional_nn.rewrite._passes import Pass
from functional_nn.rewrite._products import Product, precision_of, products_of
from functional_nn.rewrite._regions import Regions


@dataclasses.dataclass(eq=False)
class Step:
    """One equation, or several that a kernel computes together.

    Attributes:
        equation: The one that it is known by.
        compute: Takes the values of ``inputs`` and the wanted ``outputs``. If it is ``None``, the
            equation runs as it is.
        picks: Whether it can give just some of its outputs.
    """

    equation: Equation
    inputs: Sequence[Any]
    outputs: Sequence[Any]
    name: str
    compute: Callable[[list[Any], list[Any]], Sequence[Array]] | None = None
    picks: bool = False


class Plan:
    """A program as steps, in order.

    Args:
        narrow: Whether products of default precision may use 16 bits.
        sharded: Whether XLA will spread the program over devices. Which way it would cut a product
            is not known yet, and it cannot cut a kernel, so only windows are rewritten then.
    """

    def __init__(self, program: ClosedJaxpr, *, narrow: bool, sharded: bool = False) -> None:
        self.narrow = narrow
        program = program if sharded else with_attention(program, narrow)
        self.program = jaxprs.retraced(program, jaxprs.inlining())
        arrays = (v.aval for equation in self.program.eqns for v in equation.outvars)
        fuses = not (sharded or any(any(x.sharding.spec) for x in arrays if hasattr(x, "sharding")))
        self.program = with_channels_last(with_one_hots(self.program)) if fuses else self.program
        self.graph = Graph(self.program)
        self._makers: dict[Any, Step] = {}
        for equation in self.graph.equations:
            self._add(self._single(equation))
        if fuses:
            self._fuse()
        self.steps = self._needed_steps()

    def run(self, args: Sequence[Any], visit: jaxprs.Visitor) -> list[Any]:
        """The program's results, with ``visit`` giving those of the equations that are left."""
        values = jaxprs.bound_inputs(self.program, args)
        for step in self.steps:
            equation = step.equation.replace(invars=list(step.inputs), outvars=list(step.outputs))
            jaxprs.run_equations([equation], values, [], partial(self.evaluate, step, visit))
        return jaxprs.read(values, self.program.jaxpr.outvars)

    @staticmethod
    def evaluate(step: Step, visit: jaxprs.Visitor, _: Any, operands: list[Any]) -> Sequence[Any]:
        if step.compute is None:
            return visit(step.equation, operands)
        return step.compute(operands, list(step.outputs))

    def _add(self, step: Step) -> None:
        self._makers.update(dict.fromkeys(step.outputs, step))

    def _single(self, equation: Equation) -> Step:
        primitive, inputs, parameters = equation.primitive, equation.invars, equation.params
        compute: Any = None
        if primitive.name == "reduce_window_sum":
            inputs, parameters = _with_padding_absorbed(self.graph, equation)
        if primitive.name == "conv_general_dilated":
            parameters = parameters | {"allowed": precision_of(equation, self.narrow)}
        if primitive.name == "pallas_call":
            compute = lambda xs, _: compile_pallas_call(*xs, **parameters)  # noqa: E731
        elif primitive in REPLACEMENTS:
            compute = lambda xs, _: [on_kernels(primitive, *xs, **parameters)]  # noqa: E731
        return Step(equation, inputs, equation.outvars, primitive.name, compute)

    def _fuse(self) -> None:
        graph, taken = self.graph, set[int]()
        products = products_of(graph, self.narrow)
        for product in products:
            product.take_total(graph, taken)
            factors = [product.left.atom, product.right.atom]
            outputs = [product.result.atom, *filter(None, [product.total])]
            name = "product, and a sum" if product.total else "product"
            self._add(
                Step(product.equation, factors, outputs, name, partial(_multiply, product), True)
            )
        for draw in draws_of(graph):
            inputs = [*draw.bits.invars, *draw.numbers]
            self._add(Step(draw.bits, inputs, [draw.result], "random draws", draw.compute))
        chains = Chains(graph, frozenset(taken))
        regions = Regions(chains, products)
        for region in regions:
            work = Pass(region, regions.borrowed(region), chains)
            if not work.is_worthwhile():
                continue
            inputs, outputs = [use.atom for use in work.leaves], region.members
            equation, name = chains.links[outputs[0]].equation, "one pass of "
            if region.product:
                product = region.product
                inputs = [product.left.atom, product.right.atom, *inputs]
                outputs = [product.result.atom, *outputs]
                equation, name = product.equation, "product, then "
            self._add(
                Step(equation, inputs, outputs, name + ", ".join(work.names), work.compute, True)
            )

    def _needed_steps(self) -> list[Step]:
        """The steps that the results depend on, each left with only the outputs that are read."""
        before: dict[Step, list[Step]] = {}
        read, pending = set(), jaxprs.variables(self.program.jaxpr.outvars)
        while pending:
            read.add(variable := pending.pop())
            if (step := self._makers.get(variable)) and step not in before:
                inputs = jaxprs.variables(step.inputs)
                before[step] = list(filter(None, map(self._makers.get, inputs)))
                pending += inputs
        for step in before:
            if step.picks:
                step.outputs = [variable for variable in step.outputs if variable in read]
        return list(graphlib.TopologicalSorter(before).static_order())


def _multiply(product: Product, factors: list[Any], wanted: list[Any]) -> list[Array]:
    results = dict(
        zip((product.result.atom, product.total), product.compute(*factors), strict=False)
    )
    return [results[variable] for variable in wanted]


def _with_padding_absorbed(graph: Graph, window_sum: Equation) -> tuple[list[Any], dict[str, Any]]:
    """lax writes the gradient of a window sum as a pad and a window sum. This makes it one step."""
    parameters, pad = window_sum.params, graph.maker(window_sum.invars[0], "pad")
    is_plain = not any(map(any, parameters["padding"])) and set(parameters["base_dilation"]) == {1}
    if not (pad and is_plain and isinstance(pad.invars[1], Literal) and pad.invars[1].val == 0):
        return window_sum.invars, parameters
    config = pad.params["padding_config"]
    return pad.invars[:1], parameters | {
        "padding": tuple((before, after) for before, after, _ in config),
        "base_dilation": tuple(gap + 1 for _, _, gap in config),
    }
