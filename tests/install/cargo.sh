#!/usr/bin/env bash
# `cargo install`, unoptimised, from the package and from a git URL.
# Both reuse the dependencies in the checkout's target folder, and replace its binary.
# shellcheck source=lib.sh
. "$(dirname "${BASH_SOURCE[0]}")/lib.sh"

cd "$(dirname "${BASH_SOURCE[0]}")/../.."
CARGO_TARGET_DIR=$(realpath -m "${CARGO_TARGET_DIR:-target}")
export CARGO_TARGET_DIR

installs() {
  local root=$scratch/$1
  shift
  (cd "$scratch" && cargo install --quiet --debug --locked --root "$root" "$@")
  demo_answers "$root/bin/baton"
}

cargo package --quiet --locked --no-verify --allow-dirty
package=$(cargo pkgid)
mkdir "$scratch/package"
tar -xzf "$CARGO_TARGET_DIR/package/baton-router-${package##*[@#]}.crate" -C "$scratch/package" --strip-components=1
installs from-package --path "$scratch/package"

# A repository of its own, because Cargo cannot fetch from a shallow checkout.
git init -q "$scratch/repository"
git ls-files -z | tar -c --null -T - | tar -x -C "$scratch/repository"
git -C "$scratch/repository" add --all
git -C "$scratch/repository" -c user.name=test -c user.email=test@example.com commit -q -m "The tracked files"
installs from-git --git "file://$scratch/repository"
