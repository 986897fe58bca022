"""Winograd convolution: fewer multiplications, for a little more rounding error."""
