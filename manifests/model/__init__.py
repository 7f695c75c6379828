"""The manifest, as a value. No I/O."""
