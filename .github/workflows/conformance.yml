name: conformance

on:
  schedule:
    - cron: "17 4 * * 1"
  workflow_dispatch:
    inputs:
      agents:
        description: Agents to run, separated by spaces; all if empty

permissions:
  contents: read

jobs:
  conformance:
    runs-on: ubuntu-latest
    timeout-minutes: 240
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.11"
      - uses: mamba-org/setup-micromamba@v2
        with:
          micromamba-binary-path: ${{ runner.temp }}/bin/micromamba
          init-shell: none
      # Ubuntu otherwise denies the user namespace in which the agents have no network.
      - run: sudo sysctl kernel.apparmor_restrict_unprivileged_userns=0
      - run: PATH="$RUNNER_TEMP/bin:$PATH" make conformance
        env:
          AGENTS: ${{ inputs.agents }}
      - if: always()
        uses: actions/upload-artifact@v4
        with:
          name: conformance
          include-hidden-files: true
          path: |
            docs/agents.md
            .tools/conformance/results
