"""The agents' rules: `signs` recognises an agent, and `registry` loads its `base.Agent`."""
