"""Flax NNX modules that hold parameters and state, and leave the arithmetic to `ops`."""
