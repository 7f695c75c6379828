"""Crush: a project's sessions in one database."""
