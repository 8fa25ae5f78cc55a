#!/bin/sh
# Installs the system packages that the tests need, or says which they are. Starts no service.
set -eu
PATH=$PATH:/usr/local/sbin:/usr/sbin:/sbin

missing=
while read -r package program; do
    command -v "$program" >/dev/null || [ -e "$program" ] || missing="$missing $package"
done <<PACKAGES
slurm-wlm slurmctld
munge munged
openssh-server sshd
openssh-client ssh
slurmdbd slurmdbd
slurmrestd slurmrestd
slurm-wlm-jwt-plugin /usr/lib/$(uname -m)-linux-gnu/slurm-wlm/auth_jwt.so
mariadb-server mariadbd
shellcheck shellcheck
chromium chromium
tcsh tcsh
zsh zsh
fish fish
environment-modules envml
unzip unzip
rsync rsync
patchelf patchelf
task-spooler tsp
postgresql pg_ctlcluster
libmariadb-dev mariadb_config
pkgconf pkg-config
gcc gcc
mpich mpirun.mpich
libmpich-dev /usr/include/$(uname -m)-linux-gnu/mpich/mpi.h
python3-dev /usr/bin/python3-config
minimap2 minimap2
samtools samtools
bcftools bcftools
PACKAGES
[ -n "$missing" ] || exit 0

if ! command -v apt-get >/dev/null; then
    echo "The tests need these packages (by their Debian names). Install them and try again:$missing" >&2
    exit 1
fi
if [ "$(id -u)" != 0 ]; then
    if sudo -n true 2>/dev/null; then
        exec sudo -n "$0"
    fi
    echo "The tests need these packages:$missing" >&2
    echo "To install them without starting their services, run: sudo $0" >&2
    exit 1
fi

# The tests run private copies of the servers. A policy that is already there is the administrator's.
policy=/usr/sbin/policy-rc.d
if [ ! -e "$policy" ]; then
    trap 'rm -f "$policy"' EXIT
    trap 'exit 1' HUP INT TERM
    printf '#!/bin/sh\nexit 101\n' >"$policy"
    chmod +x "$policy"
fi

new_units=
for unit in ssh.service ssh.socket munge.service slurmctld.service slurmd.service slurmdbd.service \
    slurmrestd.service mariadb.service mariadb.socket postgresql.service; do
    [ -e "/lib/systemd/system/$unit" ] || new_units="$new_units $unit"
done

echo "Installing$missing"
export DEBIAN_FRONTEND=noninteractive
apt-get -qq update || echo "Some package lists could not be updated; trying with the rest." >&2
# shellcheck disable=SC2086
apt-get -qq -o DPkg::Lock::Timeout=300 install --yes --no-install-recommends $missing >/dev/null

# Or they would start at the next boot.
for unit in $new_units; do
    if [ -e "/lib/systemd/system/$unit" ] && command -v systemctl >/dev/null; then
        systemctl --quiet disable "$unit" 2>/dev/null || echo "Could not disable $unit." >&2
    fi
done
