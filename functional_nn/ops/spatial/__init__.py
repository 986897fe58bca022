"""Operators over signals, images and volumes."""
