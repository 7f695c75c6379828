"""Archon: workflow runs, their worktrees, and the provider sessions that they name."""
