# shellcheck shell=bash
# Prints this session's variables, an empty field, and then what a login has: its umask and limits, and its
# variables. Every field ends with NUL. $hpc_patience is a profile's time, and $hpc_path the PATH to start from.

env -0 && printf '\0' && hpc_file=$(mktemp) || exit
trap 'rm -f "$hpc_file"' EXIT
cd ~ || exit

# To a file, since a profile may print anything, close any descriptor, and leave processes that hold a pipe open.
# shellcheck disable=SC2016
export hpc_file hpc_dump='[ -s "$hpc_file" ] || {
    umask; for hpc_limit in c d f l m n s t u v; do echo "$hpc_limit $(ulimit -S "-$hpc_limit")"; done
    printf "\0"; env -0
} >|"$hpc_file"'
# Every shell reads this alike. With -p, bash skips BASH_ENV, and hands exported functions on as they are.
hpc_command="exec '$BASH' -pc 'eval \"\$hpc_dump\"'"

# The command is also the input, for tcsh and for a shell that the profile execs. Blank lines answer its questions.
hpc_log_in() {
    local hpc_shell
    PATH=${hpc_path:-$PATH} "$@" <<<$'\n\n\n\n'"$hpc_command" &
    hpc_shell=$!
    { sleep "${hpc_patience:?}" && kill -KILL -- "-$hpc_shell"; } &
    wait "$hpc_shell"
    kill -HUP -- "-$hpc_shell"
    kill -KILL -- "-$!"
    [ -s "$hpc_file" ]
} >/dev/null 2>&1

set -m
# Interactive, because a ~/.bashrc often returns early otherwise. tcsh takes -l only by itself.
case $SHELL in
*csh) hpc_log_in "$SHELL" -l ;;
*) hpc_log_in "$SHELL" -l -i -c "$hpc_command" ;;
esac ||
    # The profile wants a terminal, or the account has no shell. This keeps what is set before an exit.
    hpc_log_in "$BASH" -c "trap '(eval \"\$hpc_dump\")' EXIT; . /etc/profile
        for hpc_own in ~/.bash_profile ~/.bash_login ~/.profile; do [ -r \"\$hpc_own\" ] && break; done
        . \"\$hpc_own\""
cat "$hpc_file"
