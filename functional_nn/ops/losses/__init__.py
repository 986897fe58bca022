"""Losses, one for each example."""
