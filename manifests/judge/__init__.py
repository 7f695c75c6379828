"""Apply the rules to a run, and collect the findings."""
