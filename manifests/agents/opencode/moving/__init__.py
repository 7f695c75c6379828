"""Move one opencode session from one database to another."""
