"""Transformations that rewrite a function's jaxpr: ``accelerate`` and ``freeze``."""
