# shellcheck shell=bash disable=SC2154
# The steps of a build that need the job's setup and its container. environments.sh has payload.sh source this, with
# $HPC_STEP set to one of them:
#
#   describe    writes to $HPC_BUILD/platform all that, besides the recipe, decides what an install gives
#   install     makes the environment $HPC_TARGET. If it needs wheels from the worker, it writes $HPC_BUILD/python.json

set +e -o pipefail
shopt -s extglob

hpc_refuse() {
    echo "$1" >&2
    exit 1
}

# Sets hpc_found to the first of these programs that there is.
hpc_find_program() {
    for hpc_found; do hpc_found=$(type -P "$hpc_found") && return; done
    return 1
}

hpc_describe() {
    local hpc_name
    echo "$HOSTTYPE"
    # shellcheck disable=SC1091
    (. /etc/os-release && echo "$ID ${VERSION_ID%%.*}") 2>/dev/null
    for hpc_name in LOADEDMODULES CC CXX FC CFLAGS LDFLAGS CMAKE_ARGS CONDA_CHANNELS "${!PIP_@}" "${!UV_@}"; do
        [[ $hpc_name != @(PIP|UV)_* || $hpc_name = *@(INDEX|INDEX_URL|LINKS|BINARY|PRE|CONSTRAINT|NEWER|BACKEND) ]] || continue
        echo "$hpc_name=${!hpc_name//:\/\/*([^\/ ])@/://}"
    done
    [ -s "$HPC_RECIPE/environment.yml" ] && return
    type -P "$hpc_interpreter" >/dev/null ||
        hpc_refuse "There is no $hpc_interpreter on $HOSTNAME. Load one in setup, name it in python, or use conda."
    "$hpc_interpreter" -c 'import os, sys; print(os.path.realpath(sys.executable), sys.version)'
}

hpc_install_conda() {
    hpc_find_program "$MAMBA_EXE" micromamba mamba "$CONDA_EXE" conda ~/.local/bin/micromamba \
        ~/{miniforge3,miniconda3,anaconda3}/bin/conda ||
        hpc_refuse "There is no micromamba, mamba or conda on $HOSTNAME. Load one in setup."
    # The files are made read-only, which must not reach those in the user's package cache.
    export {CONDA,MAMBA}_ALWAYS_{COPY,YES}=true {CONDA,MAMBA}_REGISTER_ENVS=false
    "$hpc_found" env create --prefix "$HPC_TARGET" --file environment.yml
}

hpc_names_an_index() { [[ $'\n'$(<requirements.txt) = *$'\n'--index-url* ]]; }

# uv reads none of pip's settings, and would go past a site's own index to the public one.
hpc_uv_will_do() {
    local hpc_file
    hpc_find_program uv ~/.local/bin/uv ~/.cargo/bin/uv && hpc_uv=$hpc_found || return
    "$hpc_new" -c 'import sys; sys.exit(sys.version_info < (3, 8))' || { hpc_uv='' && return 1; }
    [[ $'\n'$(<requirements.txt) != *$'\n'--@(pre|trusted-host)* ]] || return
    if [[ -n $UV_CONFIG_FILE || -e ${XDG_CONFIG_HOME:-~/.config}/uv/uv.toml || -e /etc/uv/uv.toml ]]; then
        ! hpc_names_an_index
        return
    fi
    [ -z "$UV_INDEX$UV_INDEX_URL$UV_DEFAULT_INDEX" ] || return 0
    [ -z "$PIP_INDEX_URL$PIP_EXTRA_INDEX_URL$PIP_FIND_LINKS$PIP_NO_INDEX$PIP_CONSTRAINT" ] || return
    [ "$PIP_CONFIG_FILE" != /dev/null ] || return 0
    for hpc_file in "$PIP_CONFIG_FILE" {/etc,/etc/xdg/pip,~/.pip,"${XDG_CONFIG_HOME:-$HOME/.config}"/pip}/pip.conf; do
        [[ ! -r $hpc_file || $(<"$hpc_file") != *@(index|find?links)* ]] || return
    done
}

# Sets hpc_install to the words of an install command. Debian's Python may have neither ensurepip nor pip.
hpc_find_installer() {
    local hpc_uv='' hpc_wheels=("$HPC_BUILD"/wheels/pip/*.whl)
    if hpc_uv_will_do || [[ -n $hpc_uv && -d $HPC_BUILD/wheels ]]; then
        hpc_install=("$hpc_uv" pip install --python "$hpc_new" --link-mode copy --compile-bytecode --no-python-downloads)
        return
    elif "$hpc_new" -m pip --version || "$hpc_new" -m ensurepip --default-pip; then
        hpc_install=("$hpc_new" -m pip install)
    elif "$hpc_interpreter" -m pip --python "$hpc_new" --version; then
        hpc_install=("$hpc_interpreter" -m pip --python "$hpc_new" install)
    elif [ -e "${hpc_wheels[0]}" ]; then
        hpc_install=("$hpc_new" "${hpc_wheels[0]}/pip" install)
    else
        return 1
    fi >/dev/null 2>&1
    if ! hpc_is_old; then
        return 0
    elif [ -e "${hpc_wheels[0]}" ]; then
        hpc_install=("$hpc_new" "${hpc_wheels[0]}/pip" install)
    elif [ ! -d "$HPC_BUILD/wheels" ]; then
        "${hpc_install[@]}" --quiet --upgrade pip
    fi
    return 0
}

# A pip before 20.3 knows none of today's wheels.
hpc_is_old() { [[ $("${hpc_install[@]:0:${#hpc_install[@]}-1}" --version 2>&1) = pip\ @(?|1?|20.[0-2])[.\ ]* ]]; }

# hpc_ask_for_wheels HAS_INSTALLER
hpc_ask_for_wheels() {
    "$hpc_new" - "$1" >"$HPC_BUILD/python.json" <<'PYTHON'
import json, os, platform, sys, sysconfig
version = platform.python_version()
markers = dict(
    implementation_name=sys.implementation.name, implementation_version=version, os_name=os.name,
    platform_machine=platform.machine(), platform_python_implementation=platform.python_implementation(),
    platform_release=platform.release(), platform_system=platform.system(), python_full_version=version,
    python_version="%d.%d" % sys.version_info[:2], sys_platform=sys.platform,
)
try:
    libc = os.confstr("CS_GNU_LIBC_VERSION") or ""
except (ValueError, OSError):
    libc = ""
abi = "cp%d%d%s" % (sys.version_info[:2] + (sys.abiflags,))
print(json.dumps(dict(markers=markers, libc=libc, abi=abi, platform=sysconfig.get_platform(), has_installer=sys.argv[1] == "1")))
PYTHON
    exit 1
}

hpc_install_requirements() {
    local hpc_new=$HPC_TARGET/bin/python hpc_install hpc_line hpc_constraints=() hpc_wheels=("$HPC_BUILD"/wheels/*.*[lzp])
    # Packages on PYTHONPATH would count as installed, and the PIP_ variables would send the rest elsewhere.
    unset PYTHONPATH PIP_TARGET PIP_PREFIX PIP_ROOT PIP_REQUIRE_VIRTUALENV
    export PIP_USER=0 PIP_NO_INPUT=1 PIP_DISABLE_PIP_VERSION_CHECK=1 PIP_RETRIES=${PIP_RETRIES:-2} PIP_PROGRESS_BAR=off
    [ ! -s environment.yml ] || export PYTHONNOUSERSITE=1
    hpc_find_installer || { echo "$hpc_interpreter has no pip, and there is no uv that can stand for it" && hpc_ask_for_wheels 0; }
    if [ -d "$HPC_BUILD/wheels" ]; then
        # The worker has resolved them, and checked their hashes.
        [ ! -e "${hpc_wheels[0]}" ] || "${hpc_install[@]}" --no-index --no-deps "${hpc_wheels[@]}"
        return
    fi
    # Unlike pip, uv would let its own settings outrank the job's.
    ! hpc_names_an_index || unset UV_INDEX UV_INDEX_URL UV_DEFAULT_INDEX
    [ ! -s constraints.txt ] || hpc_constraints=(--constraint constraints.txt)
    "${hpc_install[@]}" --requirement requirements.txt "${hpc_constraints[@]}" && return
    shopt -s nocasematch
    while IFS= read -r hpc_line; do
        case $hpc_line in
        *'connection broken'* | *'failed to connect'* | *'error sending request'* | *ConnectionError* | *ProxyError* | \
            *'failed to resolve host'* | *'could not resolve host'* | *'timed out'*)
            hpc_is_old
            hpc_ask_for_wheels $?
            ;;
        esac
    done <"$HPC_BUILD/log"
    return 1
}

hpc_install() {
    cd "$HPC_RECIPE" || return
    if [ -s environment.yml ]; then hpc_install_conda; else "$hpc_interpreter" -m venv --without-pip "$HPC_TARGET"; fi || return
    [ ! -s requirements.txt ] || hpc_install_requirements
}

if [ "$HPC_STEP" = describe ]; then hpc_describe >"$HPC_BUILD/platform"; else hpc_install; fi
exit
