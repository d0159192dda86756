#!/usr/bin/env bash
# Builds the wheel and the tarball for this machine's architecture. Needs Linux, Rust and Python.
#   build.sh [FOLDER]      where they go; dist by default
# PROFILE=dev builds them unoptimised, which is quicker.
set -euo pipefail

dist=$(realpath -m "${1:-dist}")
cd "$(dirname "${BASH_SOURCE[0]}")/../.."
tools=$(realpath -m "${CARGO_TARGET_DIR:-target}")/package-tools
stage=$(mktemp -d)
trap 'rm -rf "$stage"' EXIT

python3 -m venv "$tools"
"$tools/bin/pip" install -q --disable-pip-version-check -r deploy/package/requirements.txt

# Zig links against glibc 2.17 whatever this machine has, and maturin refuses a newer symbol.
PATH=$tools/bin:$PATH maturin build --zig --compatibility manylinux2014 \
  --profile "${PROFILE:-release}" --out "$stage"

# The tarball takes the wheel's binary, so that there is one to test.
wheel=$(echo "$stage"/*.whl)
version=$(basename "$wheel" | cut -d- -f2)
name=baton-$version-$(uname -m)-linux
root=$stage/$name
python3 -m zipfile --extract "$wheel" "$stage/wheel"
install -D "$stage"/wheel/*.data/scripts/baton "$root/bin/baton"
install -D -m 644 LICENSE "$root/share/doc/baton/LICENSE"
install -D -m 644 deploy/baton.toml "$root/share/doc/baton/baton.toml"
install -D -m 644 -t "$root/lib/systemd/system" deploy/systemd/*.service

completions() {
  "$root/bin/baton" completions "$1" >"$stage/completions"
  install -D -m 644 "$stage/completions" "$root/share/$2"
}
completions bash bash-completion/completions/baton
completions zsh zsh/site-functions/_baton
completions fish fish/vendor_completions.d/baton.fish

mkdir -p "$dist"
tar -C "$stage" --sort=name --owner=0 --group=0 --numeric-owner --mode=u=rwX,go=rX \
  -czf "$dist/$name.tar.gz" "$name"
mv "$wheel" "$dist"
printf '%s\n' "$dist/$(basename "$wheel")" "$dist/$name.tar.gz"
