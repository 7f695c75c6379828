"""The commands that change a store without a directory."""
