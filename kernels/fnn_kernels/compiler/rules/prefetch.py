"""A hint that brings memory into the cache while a kernel computes."""

from jax import Array
from jax.extend.core import JaxprEqn, Primitive
from jax.interpreters import mlir
from llvmlite import ir

from fnn_kernels.compiler.builder import I32, VOID
from fnn_kernels.compiler.lowering import Context, rule
from fnn_kernels.compiler.tiles import Tile

_READ, _SECOND_LEVEL, _DATA = I32(0), I32(2), I32(1)

_prefetch_p = Primitive("cpu_prefetch")
_prefetch_p.def_impl(lambda x, wanted: x)
_prefetch_p.def_abstract_eval(lambda x, wanted: x)
mlir.register_lowering(_prefetch_p, lambda context, x, wanted: [x])


def prefetching(x: Array, wanted: Array) -> Array:
    """Returns ``x``, and starts fetching what ``wanted`` was just read from, without waiting.

    Read one element of each cache line, as in ``prefetching(x, ref[row, ::16])``. Passing a value
    through keeps JAX from removing the hint as dead code.
    """
    return _prefetch_p.bind(x, wanted)


@rule("cpu_prefetch")
def _prefetch(context: Context, equation: JaxprEqn, x: Tile, wanted: Tile) -> Tile:
    # Nothing uses the loads themselves, so LLVM removes them.
    for load in wanted.registers.flat:
        if isinstance(load, ir.LoadInstr):
            (address,) = load.operands
            context.builder.invoke("llvm.prefetch.p0", VOID, address, _READ, _SECOND_LEVEL, _DATA)
    return x
