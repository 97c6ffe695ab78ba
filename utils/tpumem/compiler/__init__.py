"""Compile a function for a TPU, or run it on the attached devices."""
