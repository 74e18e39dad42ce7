"""Batches: from whatever the user has as data to a model's arguments."""
