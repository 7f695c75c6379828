"""The bytes in a store. No I/O."""
