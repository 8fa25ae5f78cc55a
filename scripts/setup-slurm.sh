#!/bin/bash
# setup-slurm.sh RELEASE...: unpacks other releases of Slurm in .venv-slurm/RELEASE, for testing.SlurmCluster(release=).
#
# They come from other Debian suites and are not installed. Each program is pointed at its suite's own loader and
# libraries, because the daemons start themselves again by their file name, which defeats a wrapper.
set -euo pipefail
cd "$(dirname "$0")/.."
declare -A suites=([20.11]=bullseye [24.11]=trixie [26.05]=forky)
commands=(sacct sacctmgr salloc sbatch scancel scontrol sinfo squeue srun sstat slurm{ctld,d,dbd,stepd})

relocate() {
    local prefix=$1 root=$1/root name file libraries
    mkdir -p "$prefix/bin"
    libraries=$root/usr/lib/$(uname -m)-linux-gnu
    ln -s "$libraries/slurm-wlm" "$prefix/plugins"
    # A plugin's own search path would lead to this machine's Slurm.
    find "$prefix/plugins/" -maxdepth 1 -type f -name '*.so' -exec patchelf --remove-rpath {} +
    for name in "${programs[@]}"; do
        file=$(find "$root"/usr/{bin,sbin} -type f \( -name "$name" -o -name "$name-wlm" \) -print -quit)
        patchelf --output "$prefix/bin/$name" --set-interpreter "$(find "$libraries" -name 'ld-linux*' -print -quit)" \
            --force-rpath --set-rpath "$libraries/slurm-wlm:$libraries" "$file"
        chmod +x "$prefix/bin/$name"
    done
}

for release; do
    prefix=$(pwd -P)/.venv-slurm/$release
    packages=(slurm-wlm slurmdbd) programs=("${commands[@]}")
    [ "$release" = 20.11 ] || packages+=(slurmrestd slurm-wlm-jwt-plugin) programs+=(slurmrestd)
    # So that a release is unpacked again when it has moved, or lacks something that has been added here.
    stamp="$prefix ${packages[*]} ${programs[*]}"
    [ "$(cat "$prefix/installed" 2>/dev/null)" != "$stamp" ] || continue
    suite=${suites[$release]:?is not known. Choose from: ${!suites[*]}}
    echo "Unpacking Slurm $release in .venv-slurm"
    rm -rf "$prefix"
    scripts/unpack-debian.sh "$suite" "$prefix/root" "${packages[@]}"
    relocate "$prefix"
    found=$(SLURM_CONF=/dev/null "$prefix/bin/slurmd" -V)
    if [[ $found != *" $release."* ]]; then
        echo "Debian's $suite now has $found, not $release. Update the table in $0." >&2
        exit 1
    fi
    echo "$stamp" >"$prefix/installed"
done
