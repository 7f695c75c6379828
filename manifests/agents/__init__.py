"""One module of rules per agent."""
