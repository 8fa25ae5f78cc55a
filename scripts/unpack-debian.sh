#!/bin/bash
# unpack-debian.sh SUITE FOLDER PACKAGE...: unpacks packages of a Debian suite, with all that they need. Installs nothing.
set -euo pipefail
suite=$1 root=$2 state=$2.apt
shift 2

mkdir -p "$state"/{lists,cache/archives}/partial "$state/empty"
touch "$state/status"
# shellcheck disable=SC2016
archive=$(apt-get indextargets --no-release-info --format '$(REPO_URI)' | sed -n '\|/debian/$|{p;q}')
echo "deb [signed-by=/usr/share/keyrings/debian-archive-keyring.gpg] $archive $suite main" >"$state/sources.list"
cat >"$state/apt.conf" <<SETTINGS
Dir { State::Lists "$state/lists"; State::status "$state/status"; Cache "$state/cache"; };
Dir::Etc { SourceList "$state/sources.list"; SourceParts "$state/empty"; };
APT { Install-Recommends false; Sandbox::User "$(id -un)"; };
Debug::NoLocking true;
SETTINGS
apt-get -qq -c "$state/apt.conf" update
apt-get -qq -c "$state/apt.conf" install --yes --download-only "$@" >/dev/null

for name in bin sbin lib lib64; do mkdir -p "$root/usr/$name" && ln -s "usr/$name" "$root/$name"; done
for file in "$state"/cache/archives/*.deb; do
    dpkg-deb --fsys-tarfile "$file" | tar -xC "$root" --keep-directory-symlink --no-same-owner
done
rm -rf "$state"
