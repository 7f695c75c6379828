"""From a store to a directory."""
