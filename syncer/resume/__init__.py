"""The start of `run`."""
