"""The real agents judge runsync's rules. `python -m tests.conformance --help` says how."""
