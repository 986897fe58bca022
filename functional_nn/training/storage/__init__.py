"""A run's folder and the formats of its files."""
