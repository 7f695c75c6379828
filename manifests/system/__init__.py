"""The files and processes of this machine."""
