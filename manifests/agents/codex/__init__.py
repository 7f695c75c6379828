"""Codex: one rollout file per session, and an SQLite index of them."""
