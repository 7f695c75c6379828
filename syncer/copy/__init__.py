"""Copy a stored run to another store."""
