"""Accuracy recovery."""
