"""Find and judge the single sessions on this machine."""
