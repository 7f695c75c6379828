"""An agent that its user describes in a TOML file."""
