"""The commands: each parses its flags, calls one API function and prints the result."""
