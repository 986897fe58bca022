"""Kernels that treat each element alone."""
