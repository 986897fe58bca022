"""The lowering rules. Importing a module registers its rules."""

from fnn_kernels.compiler.lowering.rules import (
    control,
    conversions,
    elementwise,
    functions,
    instructions,
    memory,
    reductions,
    shapes,
)

__all__ = [
    "control",
    "conversions",
    "elementwise",
    "functions",
    "instructions",
    "memory",
    "reductions",
    "shapes",
]
