"""A generated job's shell text. All that it writes depends on all that it has seen of its inputs."""

from typing import NamedTuple

from tests.pipelines.pipeline import FAILED, LONG_AGO, RETRIED, SLICED


class Product(NamedTuple):
    #: With `{}` for the job's suffix.
    path: str
    #: Makes `$p` from the value `$v`.
    command: str
    #: For a folder, one of its files.
    member: str | None = None


_TREE = (
    'rm -rf $p; mkdir $p; for n in $(seq {}); do echo "$v $n" > $p/$n; done; exactly mkdir $p/empty; '
    "exactly chmod 700 $p/1"
)
PRODUCTS = {
    "text": Product("result{}.txt", 'echo "$v" > $p'),
    "private": Product("key{}", 'echo "$v" > $p; exactly chmod 600 $p; exactly touch -d @1000000000 $p'),
    # Binary, so it is given by location.
    "large": Product("large{}.bin", '{ echo "$v"; head -c 3000 /dev/zero; } > $p'),
    "folder": Product("case{}", _TREE.format("$parts"), "1"),
    "crowd": Product("crowd{}", _TREE.format(9), "1"),
    # Written in the job's first attempt or slice, and listed as a glob.
    "log": Product("run{}.log", 'echo "$v" > $p'),
}
GLOB = "*.log"

# On the input `$p`, and `$f`, which is that or a file in it. `$n` is a name that nothing else has.
ACTIONS = {
    "read": ":",
    "overwrite": 'echo "$HPC_JOB_NAME" > $f',
    "append": 'echo "$HPC_JOB_NAME" >> $f',
    "force": 'chmod u+w $f; echo "$HPC_JOB_NAME" >> $f',
    "edit": 'sed -i "1s/^/$HPC_JOB_NAME/" $f',
    "move": "rm -rf $n; mv $p $n",
    "symlink": 'ln -sfn $f $n; echo "$HPC_JOB_NAME" >> $n',
    "hardlink": 'ln -f $f $n; echo "$HPC_JOB_NAME" >> $n',
    "delete": "rm -rf $p",
    "delete inside": "rm -f $f",
}
# A link's target is read-only, so the right to write is left out of what a job sees. Backups are the user's.
_SEE = f"""see() {{
    local p; for p; do [ ! -e $p ] || find -L $p ! -name '*~' -printf '%p %y %m %Ts\\n'; done | LC_ALL=C sort |
    while read -r p kind mode time; do
        if [ $kind = d ]; then exactly echo -n "$p/ "; continue; fi
        [ $time -lt {LONG_AGO} ] || time=new
        exactly printf '%o:%s:' $((8#$mode & 8#555)) $time
        set -- $(cksum < $p); echo -n "$p:$1 "
    done
}}"""


def path_of(job, product):
    return PRODUCTS[product].path.format(job.suffix)


def command(job):
    """It makes every product, whether or not it lists it, so that a child may take any."""
    paths = [each.path for each in job.inputs]
    names = [f"{job.name}.{each.path}.other" for each in job.inputs]
    first = [
        f'v="{job.name} {job.salt} $(see {" ".join(paths)})"',
        *(
            f"p={each.path} f={each.path}{f'/{each.member}' if each.member else ''} n={name}; {ACTIONS[each.action]}"
            for each, name in zip(job.inputs, names, strict=True)
        ),
        f'echo "$v" > {job.name}.seen',
        *([_making(job, "log")] if "log" in job.outputs else []),
    ]
    if code := {"is retried": RETRIED, "is sliced": SLICED}.get(job.behaviour):
        first = ['if [ "$HPC_ATTEMPT" = 1 ]; then', *first, f"exit {code}", "fi"]
    made = [name for each, name in zip(job.inputs, names, strict=True) if "$n" in ACTIONS[each.action]]
    last = [
        f'v="$(cat {job.name}.seen)then $(see {" ".join(paths + made)})"',
        'echo "\\"$v\\"" > "$HPC_OBJECTIVES"',
        "v=$(cksum <<< $v)",
        *(_making(job, key) for key in PRODUCTS if key != "log" and (key in job.outputs or not is_common(job))),
    ]
    if job.behaviour == "fails":
        last += [f": > {path_of(job, 'text')}", f"exit {FAILED}"]
    body = [] if job.behaviour == "writes nothing" else [_SEE, *first, *last]
    exactly = 'exactly() { "$@"; }' if job.exact else "exactly() { :; }"
    return "\n".join([f"umask 022; parts={job.parts}", exactly, 'echo "$HPC_JOB_NAME" >> "$TRACE"', *body])


def is_common(job):
    """Other jobs may write its paths, so it writes only those that it lists."""
    return job.shares and not job.suffix


def _making(job, product):
    return f"p={path_of(job, product)}; {PRODUCTS[product].command}"
