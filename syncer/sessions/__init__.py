"""Move one session between machines, and find sessions in stores."""
