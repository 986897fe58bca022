"""Operators that take a random key."""
