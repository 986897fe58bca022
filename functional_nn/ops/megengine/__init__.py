"""MegEngine's modes, dtypes and updates."""
