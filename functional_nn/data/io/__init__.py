"""Finding and opening files."""
