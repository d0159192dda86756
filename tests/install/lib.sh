# shellcheck shell=bash
# Shared by the checks that an installed Baton works away from its source.
set -euo pipefail

scratch=$(mktemp -d)
trap 'rm -rf "$scratch"' EXIT

die() {
  echo "${0##*/}: $*" >&2
  exit 1
}

# demo_answers BINARY: in an empty folder, with only the binary's own folder on PATH.
demo_answers() (
  cd "$(mktemp -d -p "$scratch")"
  log=$PWD/log
  timeout 120 env -i PATH="${1%/*}" baton demo --listen 0 --admin-listen 0 >"$log" 2>&1 &
  demo=$!
  trap 'kill "$demo" && wait "$demo"' EXIT
  until grep -qs /v1/chat/completions "$log"; do
    kill -0 "$demo" || die "the demo did not start: $(<"$log")"
    sleep 0.1
  done
  mapfile -t urls < <(grep -o 'http://127\.0\.0\.1:[0-9]*' "$log" | awk '!seen[$0]++')
  local curl=(curl -fsS --noproxy '*' --max-time 30)
  [[ $("${curl[@]}" "${urls[0]}/v1/chat/completions" -H 'content-type: application/json' \
    -d '{"messages": [{"role": "user", "content": "hello"}], "max_tokens": 4}') == *'"finish_reason":"length"'* ]] ||
    die "the demo gave no answer"
  [[ $("${curl[@]}" -L "${urls[1]}/") == *'<html'* ]] || die "the demo has no dashboard"
  echo "$1 answers"
)
