#!/usr/bin/env bash
# A one-machine Ray cluster for `ray job submit`: loopback only, token authentication on. Ctrl-C stops it.
# Arguments go to `ray start`.
set -euo pipefail

# A job runs where its cluster started, so `python jobs/...` finds its script.
cd "$(dirname "$0")/.."
[ -d .venv ] && PATH="$PWD/.venv/bin:$PATH"

export RAY_AUTH_MODE=token RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER=0
# `ray start` sends one report even with statistics off.
export RAY_USAGE_STATS_ENABLED=0 RAY_USAGE_STATS_REPORT_URL=http://127.0.0.1:9/
export HF_HUB_DISABLE_TELEMETRY=1 DO_NOT_TRACK=1 RAY_DATA_DISABLE_PROGRESS_BARS=1
export MALLOC_MMAP_MAX_=0 MALLOC_TRIM_THRESHOLD_=4294967296 MALLOC_ARENA_MAX=1

# `ray job submit` looks for the token in the same file.
ray get-auth-token --generate >/dev/null
export RAY_AUTH_TOKEN_PATH="${RAY_AUTH_TOKEN_PATH:-$HOME/.ray/auth_token}"

# Ray's head queries cloud metadata services unless its home directory contains this file. So it gets a separate
# home, and these variables give jobs the paths of the user's models and credentials.
export HF_HOME="${HF_HOME:-${XDG_CACHE_HOME:-$HOME/.cache}/huggingface}"
export AWS_CONFIG_FILE="${AWS_CONFIG_FILE:-$HOME/.aws/config}"
export AWS_SHARED_CREDENTIALS_FILE="${AWS_SHARED_CREDENTIALS_FILE:-$HOME/.aws/credentials}"
export PYTHONUSERBASE="${PYTHONUSERBASE:-$HOME/.local}"
home="${XDG_STATE_HOME:-$HOME/.local/state}/skinray/ray-home"
mkdir -p "$home"
echo '{}' >"$home/ray_bootstrap_config.yaml"

HOME="$home" exec ray start --head --block --node-ip-address 127.0.0.1 --disable-usage-stats "$@"
