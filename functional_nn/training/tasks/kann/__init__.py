"""Predicting with KANN's model files, and fine-tuning them."""
