"""Codex: rollout files, which may continue one another, and SQLite databases about them."""
