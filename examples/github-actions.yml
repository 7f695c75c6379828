# A job that outlasts the runner's time limit: it stops the agent in time, saves, and starts itself
# again. Save it as .github/workflows/agent.yml on the default branch, then:
#   gh workflow run agent.yml -f name=job1
name: agent

on:
  workflow_dispatch:
    inputs:
      name:
        description: The run's name
        required: true
      rounds:
        description: The most rounds to take, so that an agent that never finishes is stopped
        default: "10"

permissions:
  contents: read
  actions: write # to start the next round

concurrency: agent-${{ inputs.name }}

env:
  NAME: ${{ inputs.name }}
  ROUNDS: ${{ inputs.rounds }}
  SECONDS_PER_ROUND: "20400" # 340 minutes, which leaves 20 for the installs and the final push

jobs:
  agent:
    runs-on: ubuntu-latest
    timeout-minutes: 360
    steps:
      - uses: actions/checkout@v4
        with:
          repository: your-org/runsync # your copy of its source; a private one needs `token`
          path: runsync-source
          persist-credentials: false

      - name: Install runsync and the agent
        run: |
          pipx install ./runsync-source
          # Install your own agent in place of this stand-in.
          install -D runsync-source/examples/counting-agent.sh "$RUNNER_TEMP/bin/agent"
          echo "$RUNNER_TEMP/bin" >>"$GITHUB_PATH"

      - name: Work until the time is up
        id: work
        env:
          AWS_ACCESS_KEY_ID: ${{ secrets.AWS_ACCESS_KEY_ID }}
          AWS_SECRET_ACCESS_KEY: ${{ secrets.AWS_SECRET_ACCESS_KEY }}
          RUNSYNC_PASSWORD: ${{ secrets.RUNSYNC_PASSWORD }}
        run: |
          timeout --foreground --preserve-status "$SECONDS_PER_ROUND" \
            runsync run "./$NAME" "s3://bucket/runs/$NAME" --encrypt --keep-last=20 --grace=30s \
            --log=/dev/stderr --resume='agent --resume {name}' -- agent "--name=$NAME" &
          # A cancellation signals only this shell, and kills everything 10 seconds later.
          trap 'trap "" INT TERM; kill -TERM $!; wait $!' INT TERM
          code=0
          wait $! || code=$?
          # 143 and 137 are an agent that SIGTERM or SIGKILL ended, after its work was stored.
          if ((SECONDS >= SECONDS_PER_ROUND && (code == 143 || code == 137))); then
            # An agent that never wrote its folder has those codes too, and nothing to go on from.
            runsync log "s3://bucket/runs/$NAME" --quiet
            echo "unfinished=true" >>"$GITHUB_OUTPUT"
            code=0
          fi
          exit "$code"

      - name: Start the next round
        if: steps.work.outputs.unfinished
        env:
          GH_TOKEN: ${{ github.token }}
        run: |
          if ! [ "$ROUNDS" -gt 1 ]; then
            echo "::error::The agent is unfinished, and has no rounds left. Its work is stored."
            exit 1
          fi
          gh workflow run agent.yml --repo "$GITHUB_REPOSITORY" --ref "$GITHUB_REF_NAME" \
            -f "name=$NAME" -f "rounds=$((ROUNDS - 1))"
