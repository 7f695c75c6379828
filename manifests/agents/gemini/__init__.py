"""Gemini CLI: one transcript per session, in a folder that a marker file ties to a project."""
