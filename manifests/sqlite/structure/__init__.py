"""Read the pages and b-trees of a database without SQLite."""
