#!/bin/sh
# A stand-in agent for trying the recipes. It adds a line a second to NAME/steps, up to $STEPS.
#   agent --name=NAME | agent --resume NAME
set -eu
name=${2:-${1#--name=}}
trap 'exit 143' TERM # exit 0 would tell the platform that the work is finished

mkdir -p "$name"
touch "$name/steps"
step=$(($(wc -l <"$name/steps")))
echo "Starting after step $step"
while [ "$step" -lt "${STEPS:-86400}" ]; do
    step=$((step + 1))
    echo "$step" >>"$name/steps"
    sleep 1
done
