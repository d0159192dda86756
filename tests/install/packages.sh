#!/usr/bin/env bash
# Installs the wheel and the tarball as a user without Rust would. Needs Python, curl and systemd.
#   packages.sh FOLDER     where deploy/package/build.sh has put them
# shellcheck source=lib.sh
. "$(dirname "${BASH_SOURCE[0]}")/lib.sh"

dist=$(realpath "${1:?usage: packages.sh FOLDER}")
cd "$scratch"

python3 -m venv venv
env -i PATH="$scratch/venv/bin" pip install -q --disable-pip-version-check --no-cache-dir \
  --no-index --find-links "$dist" baton-router
demo_answers "$scratch/venv/bin/baton"

mkdir prefix
tar -xzf "$dist"/baton-*-linux.tar.gz -C prefix --strip-components=1
demo_answers "$scratch/prefix/bin/baton"
prefix/bin/baton check --offline --config prefix/share/doc/baton/baton.toml
bash -c '. prefix/share/bash-completion/completions/baton && complete -p baton'

# systemd looks for the program, and reports most mistakes only as warnings.
sed "s|/usr/local|$scratch/prefix|" prefix/lib/systemd/system/baton@.service >baton@.service
systemd-analyze verify "$scratch/baton@blue.service" 2>complaints || die "$(<complaints)"
! grep baton@ complaints || die "systemd complains of the unit"
