"""Where runs are kept: stores, packs, the log, push, pull and prune. Internal to runsync."""
