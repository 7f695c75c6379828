"""The worker process that runs API calls."""
