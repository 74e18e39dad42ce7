"""Annotate, share observers, calibrate, and insert Q/DQ ops."""
