"""The planner's rules. Importing a module registers its rules."""

from fnn_kernels.compiler.tiling.rules import arrays, composites, control, products, refs, sums

__all__ = ["arrays", "composites", "control", "products", "refs", "sums"]
