"""Move one Codex session from one home to another."""
