"""One folder per agent, the table that lists them, and the `kit` of code that they share."""
