"""Strix: one scan and the repositories that it cloned."""
