"""Differentiable branches, loops and recursion."""
