#!/bin/sh
# Moves a real Strix run through a local store, then shows a damaged copy being refused.
# Usage: demo.sh [PYTHON], where PYTHON has runsync installed.
set -eu
python=${1:-python3}
project=$(cd "$(dirname "$0")/.." && pwd)
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT
cd "$work"

runsync() {
    printf '\n$ runsync %s\n' "$*"
    "$python" -m runsync "$@"
}

run=strix_runs/app-example-com_1a2b
mkdir laptop
tar -xzf "$project/tests/fixtures/strix-interrupted.tar.gz" -C laptop
echo "# An interrupted scan: 19 of its 33 history items are only in agents.db-wal."
runsync push "laptop/$run" store/scan1
runsync pull store/scan1 "server/$run"
runsync verify "server/$run"

printf '\n# A copy made by a tool that skipped *.db:\n'
cp -R "server/$run" careless-copy
rm careless-copy/.state/agents.db
status=0
runsync check careless-copy || status=$?
echo "# Exit code $status"
[ "$status" -eq 1 ]
