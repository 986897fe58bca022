"""Tasks on tables, images and arrays."""
