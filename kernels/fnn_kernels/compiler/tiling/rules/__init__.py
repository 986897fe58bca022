"""The planner's rules. Importing a module registers its rules."""

from fnn_kernels.compiler.tiling.rules import arrays, control, refs, sums

__all__ = ["arrays", "control", "refs", "sums"]
