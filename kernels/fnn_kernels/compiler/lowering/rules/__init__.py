"""The lowering rules. Importing a module registers its rules."""

from fnn_kernels.compiler.lowering.rules import (
    control,
    elementwise,
    functions,
    memory,
    reductions,
    shapes,
)

__all__ = ["control", "elementwise", "functions", "memory", "reductions", "shapes"]
