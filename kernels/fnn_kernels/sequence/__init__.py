"""Attention, recurrence and beam search."""
