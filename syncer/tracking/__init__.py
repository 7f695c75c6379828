"""What a directory knows about a store."""
