"""Scans that are kept in one checkpoint file."""
