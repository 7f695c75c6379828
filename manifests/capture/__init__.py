"""Turn a directory into a manifest."""
