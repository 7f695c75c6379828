"""Claude Code: one transcript per session, in a folder per project."""
