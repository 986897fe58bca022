"""Pairs a kernel with its plain JAX definition, and picks one when a program is lowered."""

from fnn_kernels.dispatch.batch_axes import BatchAxes
from fnn_kernels.dispatch.operation import Implementation, Operation

__all__ = ["BatchAxes", "Implementation", "Operation"]
