"""Cutting a data set into batches."""
