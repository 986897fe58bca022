"""What a matrix product takes: factors that may be computed on the way in, and its last step."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
from jax import Array

from fnn_kernels.blocks.precision import wide


class Elementwise(NamedTuple):
    """An elementwise function with its operands, for a product to evaluate a tile at a time.

    Attributes:
        function: Gets half precision as float32. If it is one of this package's, with plain
            options, a warm start need not trace it.
        operands: Each is ``None`` or broadcasts to the matrix: ``[rows, columns]``, ``[rows, 1]``,
            ``[columns]`` or ``[1]``. A factor's first operand has its whole shape.
    """

    function: Callable[..., Any] | None
    operands: tuple[Array | None, ...] = ()

    @classmethod
    def of(cls, factor: "Array | Elementwise") -> "Elementwise":
        return factor if isinstance(factor, Elementwise) else cls(None, (factor,))

    @property
    def first(self) -> Any:
        return self.operands[0]

    def __call__(self, *leading: Array) -> Any:
        """Evaluates it whole, on ``leading`` and then the operands."""
        if self.function is None:
            return (*leading, *self.operands)[0]
        matrices = jax.tree.map(lambda x: wide(x[None] if x.ndim == 1 else x), self.operands)
        return self.function(*leading, *matrices)


NOTHING = Elementwise(None)
