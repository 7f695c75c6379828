"""The API's functions. Import them from `runsync`."""
