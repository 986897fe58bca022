"""Operations whose kernel is used only on arrays large enough to repay compiling it."""

import dataclasses
from collections.abc import Callable
from typing import Any

from jax import Array

from fnn_kernels.dispatch import Implementation, Operation


@dataclasses.dataclass(frozen=True)
class SizedOperation(Operation):
    """An operation that runs its definition on the CPU too, unless ``worthwhile`` says otherwise.

    Attributes:
        worthwhile: Takes the arrays and options. It is asked at lowering, so it sees the shapes
            after ``vmap`` and sharding, and not at all under ``implementation="pallas"``.
    """

    worthwhile: Callable[..., bool]

    def __call__(
        self, *arrays: Array | None, implementation: Implementation = None, **options: Any
    ) -> Any:
        kernel = self.kernel if implementation else self._kernel_if_worthwhile
        operation = Operation(self.name, self.definition, kernel, self.batch_in, self.batch_out)
        return operation(*arrays, implementation=implementation, **options)

    def _kernel_if_worthwhile(self, *arrays: Array | None, **options: Any) -> Any:
        chosen = self.kernel if self.worthwhile(*arrays, **options) else self.definition
        return chosen(*arrays, **options)


def is_large(x: Array, *others: Array | None, **options: Any) -> bool:
    """The usual test, for an operation that makes a few passes over its first array."""
    return x.size >= 16 * 1024
