"""Rules that the user describes in a TOML file."""
