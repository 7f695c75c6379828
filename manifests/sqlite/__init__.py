"""Taking a consistent copy of a SQLite database in any state, without changing it."""
