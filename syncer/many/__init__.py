"""Every run under a prefix."""
