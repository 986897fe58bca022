"""Opens a program up for `freeze`, so that each step of a kernel is an equation of its own."""

import contextlib
import dataclasses
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from fnn_kernels.dispatch.operation import Call, dispatch_p, frozen_weights
from jax import lax
from jax.extend.core import ClosedJaxpr, JaxprEqn, find_top_trace, set_current_trace

from functional_nn.rewrite import _jaxprs as jaxprs
from functional_nn.rewrite._accelerate import accelerated_p, rewritten
from functional_nn.rewrite._folding import with_norms_folded


def expanded(program: ClosedJaxpr, *, quantizes: bool) -> ClosedJaxpr:
    """``program`` with its calls and kernels opened up, and its work on weights out of loops."""

    def run(*args: Any) -> list[Any]:
        expansion = _Expansion(sum(map(np.size, program.consts)), quantizes)
        return expansion.walk(program, args)

    return jaxprs.pruned(jax.make_jaxpr(run)(*program.in_avals))


class _Expansion:
    """Follows which values depend on the weights alone, and computes those outside any loop."""

    def __init__(self, size: int, quantizes: bool) -> None:
        self.size, self.quantizes = size, quantizes
        self.outermost = find_top_trace(())
        self.known: dict[int, Any] = {}

    def is_known(self, x: Any) -> bool:
        return id(x) in self.known or not isinstance(x, jax.core.Tracer)

    def walk(self, program: Any, args: Sequence[Any]) -> list[Any]:
        flat = jaxprs.retraced(program, jaxprs.inlining(jaxprs.CALLS - {"accelerated"}))
        return self._walk(with_norms_folded(flat, list(map(self.is_known, args))), args)

    def _walk(self, program: Any, args: Sequence[Any]) -> list[Any]:
        return jaxprs.walk(program, args, self._visit)

    def _traced(self, function: Callable[..., Any], operands: Sequence[Any]) -> list[Any]:
        return self._walk(jax.make_jaxpr(lambda *xs: function(*xs))(*operands), operands)

    def _visit(self, equation: JaxprEqn, operands: list[Any]) -> Sequence[Any]:
        name, parameters = equation.primitive.name, equation.params
        if all(map(self.is_known, operands)) and not equation.effects:
            with set_current_trace(self.outermost):
                results = jaxprs.bind(equation, operands)
            self.known.update({id(x): x for x in results})
            return results
        if jax.default_backend() == "cpu" and equation.primitive is accelerated_p:
            flat = jaxprs.retraced(parameters["jaxpr"], jaxprs.inlining())
            folded = with_norms_folded(flat, list(map(self.is_known, operands)))
            narrow = parameters["narrow"]
            return self._traced(lambda *xs: rewritten(folded, xs, narrow, False), operands)
        if jax.default_backend() == "cpu" and equation.primitive is dispatch_p:
            call = parameters["call"]
            if not call.obstacle([atom.aval for atom in equation.invars]):
                return self._kernel(call, operands)
        if inner := jaxprs.body(equation):
            return self._walk(inner, operands)
        if name in ("scan", "while", "cond") and not equation.effects:
            return getattr(self, f"_{name}")(equation, operands, **parameters)
        return jaxprs.bind(equation, operands)

    def _kernel(self, call: Call, operands: Sequence[Any]) -> Sequence[Any]:
        # A matrix that `vmap` maps is still in a weight's place.
        own_axes = call.operation.batch.of_present(call.present).batch_in
        places = zip(operands, call.batch_axes().batch_in, own_axes, strict=True)
        is_frozen = all(self.is_known(x) for x, *axes in places if None in axes and np.ndim(x) > 1)
        options = dict(call.options)
        if self.quantizes and is_frozen and call.operation.name == "dense":
            options["precision"] = "highest" if options["precision"] == "highest" else "int8"
        call = dataclasses.replace(call, options=tuple(options.items()))
        with frozen_weights(self.size) if is_frozen else contextlib.nullcontext():
            program = jax.make_jaxpr(lambda *xs: call.kernel(*map(jnp.asarray, xs)))(*operands)
        return self._walk(program, operands)

    # Each of these builds its loop again, with a body that closes over what does not change.

    def _scan(self, equation: JaxprEqn, operands: list[Any], *, jaxpr: Any, **options: Any) -> Any:
        def count_alike(outer: Sequence[Any], inner: Sequence[Any]) -> int:
            return sum(a.aval.ndim == b.ndim for a, b in zip(outer, inner, strict=True))

        end = count_alike(equation.invars, jaxpr.in_avals)
        carried = count_alike(equation.outvars, jaxpr.out_avals)
        fixed, first, xs = operands[: end - carried], operands[end - carried : end], operands[end:]

        def step(carry: list[Any], x: list[Any]) -> tuple[list[Any], list[Any]]:
            results = self.walk(jaxpr, [*fixed, *carry, *x])
            return results[:carried], results[carried:]

        kept = {name: options[name] for name in ("length", "reverse", "unroll")}
        last, ys = lax.scan(step, first, xs, **kept)
        return [*last, *ys]

    def _while(self, _: JaxprEqn, operands: list[Any], **options: Any) -> Any:
        middle = options["cond_nconsts"]
        end = middle + options["body_nconsts"]
        if options["cond_jaxpr"].out_avals[0].shape:  # Under vmap, each example has its own test.
            return jaxprs.bind(_, operands)
        return lax.while_loop(
            lambda carry: self.walk(options["cond_jaxpr"], [*operands[:middle], *carry])[0],
            lambda carry: self.walk(options["body_jaxpr"], [*operands[middle:end], *carry]),
            operands[end:],
        )

    def _cond(self, equation: JaxprEqn, operands: list[Any], *, branches: Any, **rest: Any) -> Any:
        if rest.get("branches_platforms"):
            return jaxprs.bind(equation, operands)
        return lax.switch(
            operands[0], [partial(self.walk, each, operands[1:]) for each in branches]
        )
