"""Shared vocabulary: errors, findings, text and progress."""
