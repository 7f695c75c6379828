"""From a directory to a store."""
