"""`run`: checkpoints while an agent works."""
