"""`accelerate`: runs the convolutions and pooling of any JAX function on our kernels.

The function is traced, and each such equation is replaced by one stand-in primitive.
The stand-in differentiates and batches by lax's own rules, with their results rewritten in turn,
and it picks a kernel only when it is lowered for a CPU.
"""

import functools
import inspect
import weakref
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, ParamSpec, TypeVar

import jax
from flax import nnx
from fnn_kernels.compiler.call import run_compiled
from fnn_kernels.dispatch.sharding import devices_request
from fnn_kernels.dispatch.tangents import live_jvp, of_operands_at
from jax import Array
from jax.extend import linear_util
from jax.extend.core import ClosedJaxpr, Jaxpr, JaxprEqn, Literal, Primitive, jaxpr_as_fun
from jax.extend.core import primitives as lax_primitives
from jax.interpreters import ad, batching, mlir

from functional_nn.rewrite._lax_kernels import REPLACEMENTS, on_kernels, on_lax

P = ParamSpec("P")
T = TypeVar("T")
Parameters = tuple[tuple[str, Any], ...]
Original = tuple[Primitive, Parameters]

# Primitives whose jaxprs are ordinary programs. Others, such as a Pallas kernel, stay as they are.
_CONTAINERS = frozenset(
    {"jit", "scan", "while", "cond", "shard_map", lax_primitives.remat_p.name}
    | {"call", "closed_call", "custom_jvp_call", "custom_vjp_call"}
)


def accelerate(fn: Callable[P, T]) -> Callable[P, T]:
    """``fn``, with its `lax` convolutions and pooling windows run on our CPU kernels.

    It reaches into ``jit``, ``scan``, ``while_loop``, ``cond``, ``remat``, ``shard_map`` and custom
    derivative rules, and composes with ``grad`` and ``vmap`` on either side. Whatever has no
    kernel runs unchanged. ``fn`` is traced, as by ``jit``, but not compiled: wrap the result in
    ``jit``. Updates to Flax NNX modules among its arguments, or to ``fn`` itself, are kept.

    Example:
        >>> import jax.numpy as jnp
        >>> blur = lambda x: nnx.avg_pool(x, (2, 2), (2, 2))
        >>> jax.jit(accelerate(blur))(jnp.ones((1, 4, 4, 3))).shape
        (1, 2, 2, 3)
    """
    if not callable(fn):
        raise TypeError(f"accelerate: fn must be callable, but is of type {type(fn).__name__}.")

    @functools.wraps(fn, updated=())
    def accelerated(*args: Any, **kwargs: Any) -> Any:
        if inspect.ismethod(fn):
            return _run_with_modules(fn.__func__, (fn.__self__, *args), kwargs)
        return _run_with_modules(fn, args, kwargs)

    return accelerated


def _run_with_modules(fn: Callable[..., T], args: Any, kwargs: Any) -> T:
    """NNX objects cannot change under a trace newer than they are, so the trace gets copies."""

    def is_stateful(leaf: Any) -> bool:
        return isinstance(leaf, nnx.Pytree | nnx.Variable)

    leaves, structure = jax.tree.flatten((fn, args, kwargs), is_stateful)
    modules = {place: leaf for place, leaf in enumerate(leaves) if is_stateful(leaf)}
    if not modules:
        return _run(fn, *args, **kwargs)

    def variables(tree: Any) -> dict[Any, Any]:
        return dict(nnx.to_flat_state(nnx.state(tree, nnx.Variable)))

    def call_on_copies() -> tuple[T, Any]:
        copies = nnx.clone(modules)
        before = {path: variable.get_raw_value() for path, variable in variables(copies).items()}
        fn, args, kwargs = jax.tree.unflatten(
            structure, map(copies.get, range(len(leaves)), leaves)
        )
        result = fn(*args, **kwargs)
        after = variables(copies).items()
        return result, {p: v for p, v in after if v.get_raw_value() is not before.get(p)}

    result, changed = _run(call_on_copies)
    nnx.update(modules, nnx.from_flat_state(changed))
    return result


def _run(fn: Callable[..., T], /, *args: Any, **kwargs: Any) -> T:
    """Traces, rewrites and evaluates. Arguments are closed over, so they can be of any type."""
    traced: list[Any] = []

    def arrays_only() -> list[Array]:
        traced.extend(jax.tree.flatten(fn(*args, **kwargs)))
        return [leaf for leaf in traced[0] if isinstance(leaf, Array)]

    program = jax.make_jaxpr(arrays_only)()
    arrays = iter(jaxpr_as_fun(ClosedJaxpr(_rewritten(program.jaxpr), program.consts))())
    leaves, structure = traced
    return structure.unflatten(next(arrays) if isinstance(x, Array) else x for x in leaves)


# JAX caches compiled code by the identity of a jaxpr, so each one is rewritten only once.
_rewritten_programs: weakref.WeakKeyDictionary[Any, Any] = weakref.WeakKeyDictionary()


def _rewritten_parameter(value: Any) -> Any:
    if type(value) is tuple and all(isinstance(item, ClosedJaxpr) for item in value):
        return tuple(map(_rewritten_parameter, value))
    if not isinstance(value, Jaxpr | ClosedJaxpr):
        return value
    if value not in _rewritten_programs:
        program = _rewritten(value) if isinstance(value, Jaxpr) else value.map_jaxpr(_rewritten)
        _rewritten_programs[value] = program
    return _rewritten_programs[value]


def _rewritten(jaxpr: Jaxpr) -> Jaxpr:
    pads = {eqn.outvars[0]: eqn for eqn in jaxpr.eqns if eqn.primitive is lax_primitives.pad_p}
    equations = []
    for eqn in jaxpr.eqns:
        if eqn.primitive is lax_primitives.reduce_window_sum_p:
            source = eqn.invars[0]
            if not isinstance(source, Literal) and source in pads:
                eqn = _with_padding_absorbed(eqn, pads[source])
        if eqn.primitive in REPLACEMENTS:
            original = eqn.primitive, tuple(eqn.params.items())
            parameters = {"of": original, "devices": devices_request()}
            eqn = eqn.replace(primitive=accelerated_p, params=parameters)
        elif eqn.primitive.name in _CONTAINERS:
            parameters = {name: _rewritten_parameter(value) for name, value in eqn.params.items()}
            eqn = eqn.replace(params=parameters | _rewritten_rules(eqn.params))
        equations.append(eqn)
    return jaxpr.replace(eqns=equations)


def _with_padding_absorbed(window_sum: JaxprEqn, pad: JaxprEqn) -> JaxprEqn:
    """lax writes the gradient of a window sum as a pad and a window sum. This makes it one step."""
    operand, fill = pad.invars
    parameters, config = window_sum.params, pad.params["padding_config"]
    is_plain = not any(map(any, parameters["padding"])) and set(parameters["base_dilation"]) == {1}
    if not (is_plain and isinstance(fill, Literal) and fill.val == 0):
        return window_sum
    absorbed = {
        "padding": tuple((before, after) for before, after, _ in config),
        "base_dilation": tuple(gap + 1 for _, _, gap in config),
    }
    return window_sum.replace(invars=[operand], params=parameters | absorbed)


def _rewritten_rules(parameters: dict[str, Any]) -> dict[str, Any]:
    """A custom derivative's rules, which are traced only if it is differentiated."""

    def rewriting_its_jaxpr(thunk: Callable[..., Any], *args: Any) -> tuple[Any, ...]:
        jaxpr, *rest = thunk(*args)
        return (_rewritten_parameter(jaxpr), *rest)

    wrappers: dict[str, Callable[..., Any]] = {
        "jvp_jaxpr_fun": rewriting_its_jaxpr,
        "fwd_jaxpr_thunk": rewriting_its_jaxpr,
        "bwd": _run,
    }
    return {
        name: linear_util.wrap_init(
            partial(wrappers[name], rule.call_wrapped), debug_info=rule.debug_info
        )
        for name, rule in parameters.items()
        if name in wrappers
    }


def _original(of: Original) -> Callable[..., Array]:
    return partial(of[0].bind, **dict(of[1]))


def _jvp(operands: Sequence[Array], tangents: Sequence[Any], *, of: Original, devices: Any) -> Any:
    return _run(live_jvp, _original(of), operands, tangents)


def _transpose(cotangent: Any, *operands: Any, of: Original, devices: Any) -> list[Array | None]:
    (place,) = (i for i, operand in enumerate(operands) if ad.is_undefined_primal(operand))
    linear = of_operands_at([place], _original(of), operands)
    pull = jax.linear_transpose(linear, operands[place].aval)
    (gradient,) = _run(pull, ad.instantiate_zeros(cotangent))
    return [gradient if i == place else None for i in range(len(operands))]


def _batch(operands: Sequence[Array], axes: Sequence[Any], *, of: Original, devices: Any) -> Any:
    return _run(jax.vmap(_original(of), tuple(axes)), *operands), 0


def _lowering(implementation: Callable[..., Array]) -> Any:
    def compute(*operands: Array, of: Original, devices: Any) -> Array:
        return implementation(of[0], *operands, **dict(of[1]))

    return mlir.lower_fun(compute, multiple_results=False)


# The stand-in for the primitive and parameters in `of`.
accelerated_p = Primitive("accelerated")
accelerated_p.def_impl(run_compiled(accelerated_p))
accelerated_p.def_effectful_abstract_eval(
    lambda *operands, of, devices: of[0].abstract_eval(*operands, **dict(of[1]))
)
ad.primitive_jvps[accelerated_p] = _jvp
ad.primitive_transposes[accelerated_p] = _transpose
batching.primitive_batchers[accelerated_p] = _batch
mlir.register_lowering(accelerated_p, _lowering(on_lax))
mlir.register_lowering(accelerated_p, _lowering(on_kernels), platform="cpu")
