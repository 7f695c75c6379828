"""A local run and its `.runsync/` folder."""
