"""Configs, the training loop, checkpoints and reports."""
