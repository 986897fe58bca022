"""`accelerate`: runs any JAX function on our kernels.

The function is traced, and its equations go into one stand-in primitive. Differentiating or
batching the stand-in gives others, so each holds a finished program by the time that it is lowered.
Only then, when the platform is known, is that program rewritten.
"""

import dataclasses
import itertools
import weakref
from collections.abc import Callable, Hashable, Sequence
from functools import lru_cache, partial
from typing import Any, ParamSpec, Protocol, TypeVar

import jax
from fnn_kernels.compiler import SUPPORTED_HOST
from fnn_kernels.dispatch import sharding
from fnn_kernels.dispatch.tangents import of_operands_at
from jax import Array
from jax.extend.core import ClosedJaxpr, Jaxpr, JaxprEqn, Primitive
from jax.interpreters import ad, batching, mlir

from functional_nn.rewrite import _jaxprs as jaxprs
from functional_nn.rewrite._linearize import linearized
from functional_nn.rewrite._objects import traced_in_place, wrapper_of
from functional_nn.rewrite._plan import Plan
from functional_nn.rewrite._report import report

P = ParamSpec("P")
T = TypeVar("T", covariant=True)


class Accelerated(Protocol[P, T]):
    """What `accelerate` returns."""

    def __call__(self, *args: P.args, **kwargs: P.kwargs) -> T: ...

    def explain(self, *args: P.args, **kwargs: P.kwargs) -> str:
        """A table of what this call would run on our kernels, and of what it would leave to XLA."""


def accelerate(fn: Callable[P, T]) -> Accelerated[P, T]:
    """``fn``, with its products, convolutions, attention and row-wise formulas on our CPU kernels.

    It also compiles every ``pl.pallas_call``. It reaches into ``jit``, ``scan``, ``while_loop``,
    ``cond``, ``remat``, ``shard_map`` and custom derivative rules, and composes with ``grad`` and
    ``vmap`` on either side. Whatever has no kernel runs unchanged. ``fn`` is traced on each call,
    so wrap the result in ``jit``. Its changes to Flax NNX modules and other objects are kept.

    The result has a method ``explain(*args)``, which says what is rewritten and what is left.

    Example:
        >>> import jax.numpy as jnp
        >>> layer = lambda x, w: jax.nn.softmax(x @ w)
        >>> jax.jit(accelerate(layer))(jnp.ones((8, 4)), jnp.ones((4, 2))).shape
        (8, 2)
    """

    @wrapper_of(fn, "accelerate")
    def accelerated(*args: Any, **kwargs: Any) -> Any:
        return traced_in_place(partial(fn, *args, **kwargs), partial(_run, narrow=_asks_16_bits()))

    def explain(*args: Any, **kwargs: Any) -> str:
        return report(partial(fn, *args, **kwargs), narrow=_asks_16_bits())

    result: Any = accelerated
    result.explain = explain
    return result


def _asks_16_bits() -> bool:
    # An equation cannot tell: JAX records this setting just as it does `lax.Precision.DEFAULT`.
    return jax.default_matmul_precision.value == "bfloat16"


def _run(program: ClosedJaxpr, *args: Any, narrow: bool) -> list[Array]:
    return jaxprs.walk(program.map_jaxpr(partial(_with_stand_ins, narrow=narrow)), args)


def _staged(fn: Callable[[], Any], narrow: bool) -> list[Array]:
    return _run(jax.make_jaxpr(fn)(), narrow=narrow)


def _with_stand_ins(jaxpr: Jaxpr, narrow: bool) -> Jaxpr:
    """Each stretch of equations as one stand-in. Effects, such as a collective's, stay outside."""
    live = jaxprs.prune(jaxpr.eqns, jaxpr.outvars)
    if len(live) == 1 and live[0].primitive.name == "jit":  # It keeps its cache and its donations.
        return jaxpr.replace(eqns=[_inside(live[0], narrow)])
    equations, end = [], 0
    for has_effects, group in itertools.groupby(live, lambda equation: bool(equation.effects)):
        stretch = list(group)
        end += len(stretch)
        if has_effects:
            equations += [_inside(equation, narrow) for equation in stretch]
            continue
        read_later = set(jaxprs.free_variables(live[end:], jaxpr.outvars))
        inputs = jaxprs.free_variables(stretch)
        outputs = [v for equation in stretch for v in equation.outvars if v in read_later]
        inner = jaxprs.part(jaxpr, stretch, inputs, outputs)
        parameters = {"jaxpr": inner, "narrow": narrow, "devices": sharding.devices_request()}
        equations.append(
            stretch[0].replace(
                primitive=accelerated_p, invars=inputs, outvars=outputs, params=parameters
            )
        )
    return jaxpr.replace(eqns=equations)


# JAX caches compiled code by the identity of a jaxpr, so each one is changed only once.
_bodies: weakref.WeakKeyDictionary[Any, dict[bool, Any]] = weakref.WeakKeyDictionary()


def _inside(equation: JaxprEqn, narrow: bool) -> JaxprEqn:
    """A loop or another container, with stand-ins in its bodies."""

    def changed(body: Any) -> Any:
        known, change = _bodies.setdefault(body, {}), partial(_with_stand_ins, narrow=narrow)
        if narrow not in known:
            known[narrow] = change(body) if type(body) is Jaxpr else body.map_jaxpr(change)
        return known[narrow]

    return jaxprs.with_bodies(equation, changed)


def _jvp(
    operands: Sequence[Array], tangents: Sequence[Any], *, jaxpr: Any, narrow: bool, devices: Any
) -> Any:
    live = [i for i, tangent in enumerate(tangents) if type(tangent) is not ad.Zero]
    forward, linear, moved = linearized(jaxpr, live, narrow)
    results = _run(forward, *operands, narrow=narrow)
    ys, saved = results[: len(moved)], results[len(moved) :]
    pushed = iter(_run(linear, *saved, *(tangents[i] for i in live), narrow=narrow))
    return ys, [
        next(pushed) if moves else ad.Zero(jax.typeof(y).to_tangent_aval())
        for y, moves in zip(ys, moved, strict=True)
    ]


def _transpose(
    cotangents: Sequence[Any], *operands: Any, jaxpr: Any, narrow: bool, devices: Any
) -> list[Array | None]:
    places = [i for i, operand in enumerate(operands) if ad.is_undefined_primal(operand)]
    given = [i for i, cotangent in enumerate(cotangents) if type(cotangent) is not ad.Zero]

    def linear(*args: Array) -> list[Array]:
        results = jaxprs.walk(jaxpr, args)
        return [results[i] for i in given]

    def pulled() -> Sequence[Array]:
        types = [operands[i].aval for i in places]
        pull = jax.linear_transpose(of_operands_at(places, linear, operands), *types)
        return pull([cotangents[i] for i in given])

    gradients = _staged(pulled, narrow)
    return list(map(dict(zip(places, gradients, strict=True)).get, range(len(operands))))


def _batch(
    axis: Any,
    operands: Sequence[Array],
    dims: Sequence[Any],
    *,
    jaxpr: Any,
    narrow: bool,
    devices: Any,
) -> Any:
    mapped: list[bool] = []

    def apart(*args: Array) -> tuple[list[Array], list[Array]]:
        """The results that differ between the examples, and those that they share."""
        results = jaxprs.walk(jaxpr, args)
        mapped.extend(getattr(y, "batch_dim", None) is not None for y in results)
        shared = [y for y, is_mapped in zip(results, mapped, strict=True) if not is_mapped]
        return list(itertools.compress(results, mapped)), shared

    options = {"axis_name": axis.name, "axis_size": axis.size, "spmd_axis_name": axis.spmd_name}
    results = _staged(lambda: jax.vmap(apart, tuple(dims), (0, None), **options)(*operands), narrow)
    own, shared = iter(results), iter(results[sum(mapped) :])
    return [next(own if each else shared) for each in mapped], [0 if m else None for m in mapped]


def rewritten(jaxpr: Any, operands: Sequence[Array], narrow: bool, sharded: bool) -> list[Array]:
    """A stand-in's results on a CPU. The bodies of its loops get stand-ins in their turn."""
    plan = Plan(jaxpr, narrow=narrow, sharded=sharded)
    return plan.run(operands, lambda equation, xs: jaxprs.bind(_inside(equation, narrow), xs))


def _lower(context: Any, *values: Any, jaxpr: Any, narrow: bool, devices: Any, on_cpu: bool) -> Any:
    module = context.module_context

    def compute(*operands: Array) -> list[Array]:
        if not (on_cpu and SUPPORTED_HOST) or module.lowering_parameters.for_export:
            return jaxprs.walk(jaxpr, operands)
        return rewritten(jaxpr, operands, narrow, sharding.spans_devices(module.axis_context))

    return mlir.lower_fun(compute, multiple_results=True)(context, *values)


@dataclasses.dataclass(frozen=True)
class _Program:
    """A jaxpr that equals any other that computes alike, since each eager call traces anew."""

    signature: Hashable
    jaxpr: Any = dataclasses.field(compare=False)


@lru_cache(maxsize=256)
def _compiled(program: _Program, **parameters: Any) -> Any:
    return jax.jit(partial(accelerated_p.bind, jaxpr=program.jaxpr, **parameters))


def _evaluate(*operands: Array, jaxpr: Any, **parameters: Any) -> list[Array]:
    with jax.disable_jit(False):
        return _compiled(_Program(jaxprs.signature(jaxpr), jaxpr), **parameters)(*operands)


# The stand-in for `jaxpr`. With `narrow`, its products of default precision may use 16 bits.
accelerated_p = Primitive("accelerated")
accelerated_p.multiple_results = True
accelerated_p.def_impl(_evaluate)
accelerated_p.def_abstract_eval(lambda *operands, jaxpr, **_: jaxpr.out_avals)
ad.primitive_jvps[accelerated_p] = _jvp
ad.primitive_transposes[accelerated_p] = _transpose
batching.fancy_primitive_batchers[accelerated_p] = _batch
mlir.register_lowering(accelerated_p, partial(_lower, on_cpu=False))
mlir.register_lowering(accelerated_p, partial(_lower, on_cpu=True), platform="cpu")
