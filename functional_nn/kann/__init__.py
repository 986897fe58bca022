"""KANN's `.kan` model files."""
