"""Readers and batching, in NumPy."""
