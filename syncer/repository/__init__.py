"""One stored run: its log, its packs and its keys."""
