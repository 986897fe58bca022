"""One JAX primitive that runs either a kernel or its plain XLA definition.

The choice waits until lowering, the first moment at which the platform, the devices and whether
the program is being exported are all known.
"""

import contextlib
import dataclasses
import functools
import math
from collections.abc import Callable, Iterator, Sequence
from contextvars import ContextVar
from typing import Any, Literal

import jax
import jax.numpy as jnp
from jax import Array
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir

from fnn_kernels.compiler import MAX_ELEMENTS, SUPPORTED_HOST
from fnn_kernels.compiler.call import run_compiled
from fnn_kernels.dispatch import sharding
from fnn_kernels.dispatch.batch_axes import Axes, BatchAxes
from fnn_kernels.dispatch.promotion import standard_promotion
from fnn_kernels.dispatch.tangents import live_jvp

Implementation = Literal["xla", "pallas"] | None

_HALF = (jnp.float16, jnp.bfloat16)
_DTYPES = (*_HALF, jnp.float32, jnp.int32, jnp.uint32)
_SHORT_INTEGERS = (jnp.int8, jnp.uint8, jnp.int16, jnp.uint16, jnp.bool_)

_frozen: ContextVar[int | None] = ContextVar("frozen", default=None)


def weights_are_frozen() -> bool:
    """Whether a kernel may count any preparation of its weights as free."""
    return _frozen.get() is not None


def frozen_size() -> int:
    """How many frozen weights the whole program reads, which decides whether they stay in cache."""
    return _frozen.get() or 0


@contextlib.contextmanager
def frozen_weights(size: int) -> Iterator[None]:
    """Tells the kernels traced inside that their calls on weights alone will be run only once."""
    token = _frozen.set(size)
    try:
        yield
    finally:
        _frozen.reset(token)


@dataclasses.dataclass(frozen=True)
class Operation:
    """A function with two implementations, called as ``operation(*arrays, **options)``.

    Arrays may be ``None``; options are hashable. The result is an array or a flat tuple of them.
    Differentiating an operation differentiates its definition, so gradient rules may call one.

    Attributes:
        name: Names the operation in errors.
        definition: What it means, in plain JAX. Runs wherever the kernel cannot.
        kernel: The same function through ``cpu_call``. Its results are cast to the definition's
            dtypes.
        batch_in: As in ``BatchAxes``. This is all that ``vmap`` and sharding need to know.
        batch_out: As in ``BatchAxes``.
        worthwhile: Takes the arrays and options, and says whether the kernel repays compiling it.
            It sees the shapes after ``vmap`` has folded them and sharding has cut them.
        takes_narrow: Whether the kernel reads half precision, short integers and booleans as
            they are. Otherwise it receives half precision as float32, and never runs on the rest.
    """

    name: str
    definition: Callable[..., Any]
    kernel: Callable[..., Any]
    batch_in: Axes
    batch_out: Axes
    worthwhile: Callable[..., bool] | None = None
    takes_narrow: bool = False

    @property
    def batch(self) -> BatchAxes:
        return BatchAxes(self.batch_in, self.batch_out)

    def __call__(
        self, *arrays: Array | None, implementation: Implementation = None, **options: Any
    ) -> Any:
        if implementation not in (None, "xla", "pallas"):
            raise ValueError(
                f"{self.name}: implementation={implementation!r} is not None, 'xla' or 'pallas'."
            )
        present = tuple(array is not None for array in arrays)
        call = Call(self, tuple(sorted(options.items())), present, implementation == "pallas")
        given = [array for array in arrays if array is not None]
        if implementation == "xla":
            results = sharding.run_with_types(call.definition, given, *call.batch_axes())
        else:
            results = call.bind(*given)
        return results[0] if len(results) == 1 else tuple(results)


@dataclasses.dataclass(frozen=True, repr=False)
class Call:
    """An operation with its options, over a flat list of arrays.

    Attributes:
        mapped: For each enclosing ``vmap``, outermost first, the arrays that it maps on axis 0.
    """

    operation: Operation
    options: tuple[tuple[str, Any], ...]
    present: tuple[bool, ...]
    forced: bool
    mapped: tuple[tuple[bool, ...], ...] = ()

    def __repr__(self) -> str:
        return self.operation.name

    def bind(self, *arrays: Array) -> Sequence[Array]:
        bind = functools.partial(dispatch_p.bind, call=self, devices=sharding.devices_request())
        return sharding.run_with_types(bind, arrays, *self.batch_axes())

    def definition(self, *arrays: Array) -> list[Array]:
        return self._flat(self.operation.definition)(*arrays)

    def kernel(self, *arrays: Array) -> list[Array]:
        types = _result_types(self, *map(jax.typeof, arrays))
        widened = () if self.operation.takes_narrow else _HALF
        given = (x.astype(jnp.float32) if x.dtype in widened else x for x in arrays)
        results = self._flat(self._kernel_if_worthwhile)(*given)
        return [y.astype(wanted.dtype) for y, wanted in zip(results, types, strict=True)]

    def _kernel_if_worthwhile(self, *arrays: Array | None, **options: Any) -> Any:
        operation = self.operation
        if self.forced or not operation.worthwhile or operation.worthwhile(*arrays, **options):
            return operation.kernel(*arrays, **options)
        return operation.definition(*arrays, **options)

    def batch_axes(self) -> BatchAxes:
        """The axes along which the arrays and the results can be cut into independent parts."""
        if not self.mapped:
            return self.operation.batch.of_present(self.present)
        arrays = tuple(0 if is_mapped else None for is_mapped in self.mapped[0])
        return BatchAxes(arrays, (0,) * len(self.operation.batch_out))

    def obstacle(self, inputs: Sequence[Any]) -> str | None:
        """Why the kernel cannot take arrays of these types, if it cannot."""
        if not SUPPORTED_HOST:
            return "kernels need a POSIX system"
        dtypes = _DTYPES + _SHORT_INTEGERS * self.operation.takes_narrow
        for array in (*inputs, *_result_types(self, *inputs)):
            if array.dtype not in dtypes:
                return f"kernels do not compute in {array.dtype}"
            if not 0 < math.prod(array.shape) <= MAX_ELEMENTS:
                return f"kernels take arrays of 1 to {MAX_ELEMENTS} elements, not {array.shape}"
        return None

    def _flat(self, function: Callable[..., Any]) -> Callable[..., list[Array]]:
        @standard_promotion()
        def flat(*arrays: Array) -> list[Array]:
            remaining = iter(arrays)
            slots = [next(remaining) if is_present else None for is_present in self.present]
            return jax.tree.leaves(function(*slots, **dict(self.options)))

        for level in reversed(self.mapped):
            flat = jax.vmap(flat, tuple(0 if is_mapped else None for is_mapped in level))
        return flat


@functools.lru_cache(maxsize=4096)
def _result_types(call: Call, *inputs: Any) -> list[Any]:
    return jax.make_jaxpr(call.definition)(*inputs).out_avals


def _lower(context: Any, *values: Any, call: Call, devices: Any, on_cpu: bool) -> Any:
    module = context.module_context
    if module.lowering_parameters.for_export:
        obstacle: str | None = "an exported program cannot hold kernels"
    else:
        obstacle = call.obstacle(context.avals_in) if on_cpu else "kernels run on the CPU only"
    function: Callable[..., Any]
    if obstacle and call.forced:
        raise ValueError(f"{call}: implementation='pallas' cannot run: {obstacle}.")
    if obstacle:
        function = call.definition
    elif sharding.spans_devices(module.axis_context):
        function = sharding.partitioned(call.kernel, *call.batch_axes())
    else:
        function = call.kernel
    return mlir.lower_fun(function, multiple_results=True)(context, *values)


def _jvp(arrays: Sequence[Array], tangents: Sequence[Any], *, call: Call, devices: Any) -> Any:
    _, pushed = live_jvp(call.definition, arrays, tangents)
    return call.bind(*arrays), [
        ad.Zero(jax.typeof(tangent)) if tangent.dtype == jax.dtypes.float0 else tangent
        for tangent in pushed
    ]


def _batch(
    arrays: Sequence[Array], dims: Sequence[int | None], *, call: Call, devices: Any
) -> tuple[Sequence[Array], Sequence[int | None]]:
    if call.batch_axes().folds(dims):
        return call.batch_axes().fold(call.bind, arrays, dims)
    fronted = [
        x if dim is None else jnp.moveaxis(x, dim, 0) for x, dim in zip(arrays, dims, strict=True)
    ]
    level = tuple(dim is not None for dim in dims)
    results = dataclasses.replace(call, mapped=(level, *call.mapped)).bind(*fronted)
    return results, [0] * len(results)


dispatch_p = Primitive("kernel_or_xla")
dispatch_p.multiple_results = True
dispatch_p.def_impl(run_compiled(dispatch_p))
dispatch_p.def_abstract_eval(lambda *inputs, call, devices: _result_types(call, *inputs))
mlir.register_lowering(dispatch_p, functools.partial(_lower, on_cpu=False))
mlir.register_lowering(dispatch_p, functools.partial(_lower, on_cpu=True), platform="cpu")
ad.primitive_jvps[dispatch_p] = _jvp
batching.primitive_batchers[dispatch_p] = _batch
