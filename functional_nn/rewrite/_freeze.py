"""``freeze``: does the work that depends on the weights alone once, instead of on every call."""

import functools
import operator
from collections.abc import Callable, Iterator, Sequence
from typing import Any, Literal, NamedTuple, TypeVar, cast

import jax
import numpy as np
from flax.errors import TraceContextError
from jax import Array
from jax.extend.core import ClosedJaxpr, Jaxpr

from functional_nn.ops.core._checks import check_choice
from functional_nn.rewrite import _jaxprs as jaxprs
from functional_nn.rewrite._accelerate import accelerate
from functional_nn.rewrite._expand import expanded
from functional_nn.rewrite._objects import Reachable, snapshot, wrapper_of

F = TypeVar("F", bound=Callable[..., Any])

# Each argument costs a call about a microsecond, while a large constant is slow to compile.
_MOST_EMBEDDED = 2**14
_REDONE = frozenset({"broadcast_in_dim", "iota", "reshape"})

_type_of_array = operator.attrgetter("aval")

_NOT_REPEATABLE = (
    "freeze: the function {}, so every frozen call would repeat its first. Call model.eval() "
    "before freezing, or pass a random key as an argument."
)


def freeze(function: F, *, precision: Literal["float32", "bfloat16", "int8"] | None = None) -> F:
    """``function`` compiled for inference, with a snapshot of its weights, prepared once.

    Kernels repack and transform their weights on every call, which at small batches can cost as
    much as using them. Here that happens on the first call with each input shape. Batch norm is
    folded into the convolution before it. The result is for running on one device, and not for
    differentiating. Strings, booleans and keywords that are not arrays are compiled in.

    Args:
        function: A model, or a function that closes over one. It is copied, with its arrays.
        precision: ``"bfloat16"`` allows 16-bit products. ``"int8"`` also quantizes the weights of
            matrix products for each output channel, and their inputs for each row as they come.
            Either one applies `accelerate`, so that it reaches any model's products.

    Raises:
        ValueError: On a call, if the function draws random numbers of its own or changes its state.

    Example:
        >>> import jax.numpy as jnp
        >>> weights = jnp.ones((4, 2))
        >>> freeze(lambda x: x @ weights)(jnp.ones((1, 4))).tolist()
        [[4.0, 4.0]]
    """
    named = wrapper_of(function, "freeze")
    check_choice("freeze", precision, (None, "float32", "bfloat16", "int8"), "precision")
    own: Any = snapshot(function)
    specialised: dict[Any, Callable[..., Any]] = {}
    matmuls = None if precision == "float32" else jax.default_matmul_precision.value
    if precision in ("bfloat16", "int8"):
        own, matmuls = accelerate(own), "bfloat16"

    def specialise(arrays: Sequence[Any], arguments: Callable[..., Any]) -> Callable[..., Any]:
        def call(*traced: Array) -> Any:
            args, kwargs = arguments(traced)
            with jax.default_matmul_precision(matmuls):
                return own(*args, **kwargs)

        program, results = _trace(call, list(map(jax.typeof, arrays)))
        compute = _compiled(expanded(program, quantizes=precision == "int8"), own)
        return lambda *arrays: results(compute(*arrays))

    def frozen(*args: Any, **kwargs: Any) -> Any:
        try:  # For plain arrays, the general way would add half to the time of a small call.
            signature: Any = None if kwargs else tuple(map(_type_of_array, args))
        except AttributeError:
            signature = None
        arguments: Any = None
        if signature is None:
            args, arguments = _Layout.of((args, kwargs), len(jax.tree.leaves(args)))
            signature = arguments, *map(jax.typeof, args)
        compute = specialised.get(signature)
        if compute is None:
            compute = specialised[signature] = specialise(args, arguments or (lambda xs: (xs, {})))
        return compute(*args)

    return cast(F, named(frozen))


@jax.tree_util.register_pytree_node_class
class _InOrder:
    """A dict that keeps its order when it is flattened, and comes back as a dict."""

    def __init__(self, items: dict[Any, Any]) -> None:
        self.items = items

    def tree_flatten(self) -> tuple[list[Any], tuple[Any, ...]]:
        return list(map(self.wrap, self.items.values())), tuple(self.items)

    @classmethod
    def tree_unflatten(cls, keys: tuple[Any, ...], values: Sequence[Any]) -> dict[Any, Any]:
        return dict(zip(keys, values, strict=True))

    @classmethod
    def wrap(cls, tree: Any) -> Any:
        if type(tree) in (tuple, list):
            return type(tree)(map(cls.wrap, tree))
        return cls(tree) if type(tree) is dict else tree


class _Layout(NamedTuple):
    """A pytree without its arrays. Calling it puts arrays back."""

    structure: Any
    others: tuple[tuple[int, type, Any], ...]

    @classmethod
    def of(cls, tree: Any, numbers: int = 0) -> tuple[Any, "_Layout"]:
        """The arrays and the layout. Python numbers in the first ``numbers`` leaves are arrays."""
        leaves, structure = jax.tree.flatten(_InOrder.wrap(tree))
        arrays, others = [], []
        for place, leaf in enumerate(leaves):
            is_number = place < numbers and type(leaf) in (int, float, complex)
            if is_number or isinstance(leaf, Array | np.ndarray | np.generic):
                arrays.append(leaf)
            else:
                others.append((place, type(leaf), leaf))
        return arrays, cls(structure, tuple(others))

    def __call__(self, arrays: Sequence[Any]) -> Any:
        leaves = list(arrays)
        for place, _, leaf in self.others:
            leaves.insert(place, leaf)
        return self.structure.unflatten(leaves)


def _trace(function: Callable[..., Any], types: Sequence[Any]) -> tuple[ClosedJaxpr, _Layout]:
    """The jaxpr and its results' layout. Tracing twice shows whether all calls are alike."""
    layouts = []

    def arrays(*args: Array) -> list[Array]:
        results, layout = _Layout.of(function(*args))
        layouts.append(layout)
        return results

    try:
        # New function objects, or JAX's cache would hand back the first trace.
        first, second = (jax.make_jaxpr(lambda *args: arrays(*args))(*types) for _ in range(2))
    except (TraceContextError, jax.errors.UnexpectedTracerError) as error:
        cause = "updates its own state, such as a random stream or batch statistics"
        raise ValueError(_NOT_REPEATABLE.format(cause)) from error
    numbers = list(_numbers(first)), list(_numbers(second))
    if len(numbers[0]) != len(numbers[1]) or not all(map(_are_equal, *numbers)):
        raise ValueError(_NOT_REPEATABLE.format("uses different numbers each time that it runs"))
    return first, layouts[0]


def _numbers(program: Any) -> Iterator[Any]:
    """The constants and literals of a jaxpr, and of those inside it."""
    yield from getattr(program, "consts", ())
    jaxpr = jaxprs.opened(program)
    for equation in jaxpr.eqns:
        yield from (atom.val for atom in equation.invars if hasattr(atom, "val"))
        for inner in jax.tree.leaves(list(equation.params.values())):
            yield from _numbers(inner) if isinstance(inner, Jaxpr | ClosedJaxpr) else ()
    yield from (atom.val for atom in jaxpr.outvars if hasattr(atom, "val"))


def _are_equal(a: Any, b: Any) -> bool:
    if a is b or any(isinstance(x, jax.core.Tracer) for x in (a, b)):
        return a is b
    with jax.core.eval_context():
        if jax.dtypes.issubdtype(jax.typeof(a).dtype, jax.dtypes.prng_key):
            a, b = map(jax.random.key_data, (a, b))
    return np.asarray(a).tobytes() == np.asarray(b).tobytes()


def _compiled(flat: ClosedJaxpr, own: Any) -> Callable[..., list[Array]]:
    """The program, with what depends on the weights alone already worked out."""
    program, results = flat.jaxpr, flat.jaxpr.outvars
    varying, constant = jaxprs.downstream(program.eqns, program.invars)
    # A broadcast is cheaper to redo than to read, and a view is free.
    redone = [each for each in constant if each.primitive.name in _REDONE]
    remaining = jaxprs.prune([*redone, *varying], results)
    needed = [v for v in jaxprs.free_variables(remaining, results) if v not in program.invars]
    prepared = [variable for variable in needed if variable not in program.constvars]

    @jax.jit
    def prepare(weights: Sequence[Array]) -> list[Array]:
        values = dict(zip(program.constvars, weights, strict=True))
        return jaxprs.run_equations(jaxprs.prune(constant, prepared), values, prepared)

    copied = Reachable([own]).atoms
    with jax.core.eval_context():  # Even if the first call is inside the caller's own jit.
        weights = [x if id(x) in copied else _copy(x) for x in flat.consts]
        weights = jax.device_put(weights)
        held = dict(zip([*program.constvars, *prepared], weights + prepare(weights), strict=True))
    passed = [name for name in needed if held[name].size > _MOST_EMBEDDED]
    held = {name: held[name] for name in needed}

    @jax.jit
    def compute(*arrays: Array) -> list[Array]:
        values = held | dict(zip([*passed, *program.invars], arrays, strict=True))
        return jaxprs.run_equations(remaining, values, results)

    return functools.partial(compute, *(held[name] for name in passed))


def _copy(x: Any) -> Any:
    return jax.device_put(x, may_alias=False) if isinstance(x, Array) else np.array(x)
