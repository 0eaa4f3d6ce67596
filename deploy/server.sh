#!/bin/sh
# server.sh PRESET|FILE.yaml [...]: serves the best policy of the run that trainer.sh makes from the same words.
set -eu
name=$(basename "$1")
run="$HOME/runs/${STAMPEDE_RUN:-${name%.*}}"
# Clients get a token of their own, since the cluster's lets its holder run any code.
sh /srv/deploy/token.sh /srv/token/serve
STAMPEDE_TOKEN=${STAMPEDE_TOKEN:-$(cat /srv/token/serve)}
export STAMPEDE_TOKEN

echo "The server starts once $run has a best policy."
until [ -e "$run/checkpoints/policy-best.safetensors" ] || [ -e "$run/summary.json" ]; do sleep 1; done
# shellcheck disable=SC2086
exec stampede serve "$run" --host 0.0.0.0 --port 8000 --follow 5 ${STAMPEDE_SERVE:-}
