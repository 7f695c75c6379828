"""What a run is: scan, capture, hash, compare and judge it. Internal to runsync."""
