"""Pallas kernels for the CPU, and the compiler that runs them."""
