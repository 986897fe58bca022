"""Operators that rearrange, index and reduce arrays."""
