"""The click commands: parse, call the API, print."""
