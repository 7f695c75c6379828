"""Pi, Claude Code and Codex: one transcript a session."""
