"""Typed settings, and their TOML form."""
