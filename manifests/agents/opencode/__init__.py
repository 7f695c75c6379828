"""opencode 1.x and 2.x: the sessions of all projects in one database."""
