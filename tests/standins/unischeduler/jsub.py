"""``jsub``: options and directives become jobs."""

import os
import pwd
import re
import shlex
from pathlib import Path

from tests.standins import CLEAN_PATH, Job
from tests.standins.unischeduler.arguments import Refusal, Reply, parse

_FLAGS = "-x -r -rn -H -ux -djm -pjm"
_IN_SCRIPTS = "-J -q -P -n -R -hosts -m -gpgpu -cwd -i -o -e -E -Ep -app"
_VALUES = f"{_IN_SCRIPTS} -Jd -M -W -We -L -nnode -port -f -w -b -t -mf -aps"
_DIRECTIVES = {"-x", "-r", "-rn", *_IN_SCRIPTS.split()}
_POSITIVE = r"[1-9]\d*"
_GRAMMAR = {
    "-n": rf"{_POSITIVE}(,{_POSITIVE})?",
    "-M": _POSITIVE,
    "-W": _POSITIVE,
    "-hosts": rf"{_POSITIVE}( hselect=\S+)?",
    "-gpgpu": r"\d+( (type|vendor)=\S+| (gmem|sm|mig)=\d+)*",
    "-R": rf"(\s*(span\[(hosts=1|ptile={_POSITIVE})\]|select\[[^\]]+\]"
    r"|rusage\[(\w+=\d+(/slot|/host)?[ &|]*)+\]))+",
}


def jsub(site, call):
    options, words = parse(call["args"], flags=_FLAGS, values=_VALUES)
    if not words and call["stdin"] is None:
        return None
    script = _script_at(Path(call["cwd"], words[0])) if words else call["stdin"]
    if not words and not script.strip():
        raise Refusal("No command is specified. Job not submitted.")
    if len(os.fsencode(script)) > 4096:
        raise Refusal("The script is longer than 4096 bytes. Job not submitted.")
    notices = _merge_directives(site, script, options)
    _check(site, options)
    name, indexes = _name(site, options)
    if not site._has_room(len(indexes)):
        raise Refusal("User has reached the pending job limit. Job not submitted.")
    number, site.next_id = site.next_id, site.next_id + 1
    command = " ".join(words)
    if not words:
        spool = site.folder / f"script.{number}"
        spool.write_bytes(os.fsencode(script))
        command = shlex.join([*_interpreter(script), str(spool)])
    elif script and "/" not in words[0]:
        command = f"./{command}"
    name = name or " ".join(words) or ";".join(script.splitlines())
    request = {"args": call["args"], "options": options, "script": script, "cwd": call["cwd"]}
    site._enqueue(*(_job(site, call, request, command, name, number, index) for index in indexes))
    return Reply(notices + site.quirks.submit_reply.format(id=number, queue=options["-q"]) + "\n")


def _script_at(path):
    try:
        content = path.read_bytes()
    except OSError:
        return ""
    return "" if b"\0" in content else os.fsdecode(content)


def _interpreter(script):
    first = script.split("\n", 1)[0]
    return first[2:].strip(" ").split(" ", 1) if first.startswith("#!") else ["/bin/sh"]


def _merge_directives(site, script, options):
    notices = ""
    for line in re.findall(r"^#[JB]SUB(.*)", script, re.MULTILINE):
        try:
            found, rest = parse(shlex.split(line), flags=_FLAGS, values=_VALUES)
        except ValueError as error:
            raise Refusal(f"Bad line in script: {error}. Job not submitted.") from None
        if rest:
            raise Refusal(f"Bad argument <{rest[0]}> in script. Job not submitted.")
        for option, value in found.items():
            if option not in _DIRECTIVES:
                if site.quirks.unlisted_directives == "refuse":
                    raise Refusal(f"Option {option} is not supported in a script. Job not submitted.")
            elif option in options:
                notices += f"Repeated argument <{option} {value}> in script, ignored\n"
            else:
                options[option] = value
    return notices


def _check(site, options):
    for option, grammar in _GRAMMAR.items():
        if option in options and not re.fullmatch(grammar, options[option]):
            raise Refusal(f"Bad argument for option {option}: {options[option]}. Job not submitted.")
    if options.setdefault("-q", site.queues[0]) not in site.queues:
        raise Refusal(f"{options['-q']}: No such queue. Job not submitted.")
    if "-gpgpu" in options and not int(options["-gpgpu"].split()[0]) and not site.quirks.zero_gpus:
        raise Refusal("Bad argument for option -gpgpu: 0. Job not submitted.")


def _name(site, options):
    if "-J" not in options:
        return None, [0]
    name, indexes = options["-J"], [0]
    if array := re.fullmatch(r"(.*)\[(\d+)-(\d+)\]", name):
        name, indexes = array[1], range(int(array[2]), int(array[3]) + 1)
        if not indexes or indexes[0] < 1 or indexes[-1] > site.max_array_index:
            raise Refusal(f"Job array index must be from 1 to {site.max_array_index}. Job not submitted.")
    if not re.fullmatch(site.quirks.name_pattern, name):
        raise Refusal("Bad job name. Job not submitted.")
    return name, indexes


def _hosts(options):
    slots = int(options.get("-n", "1").split(",")[0])
    tile = re.search(r"ptile=(\d+)", options.get("-R", ""))
    each = int(tile[1]) if tile else -(-slots // int(options.get("-hosts", "1").split()[0]))
    return [(f"node{n + 1}", min(each, slots - used)) for n, used in enumerate(range(0, slots, each))]


def _job(site, call, request, command, name, number, index):
    options, hosts = request["options"], _hosts(request["options"])
    user = pwd.getpwuid(call["uid"])

    def path(option, base):
        if option not in options:
            return None
        text = options[option].replace("%J", str(number)).replace("%I", str(index))
        return base / re.sub(r"\$\{?(\w+)\}?", lambda match: call["env"].get(match[1], ""), text)

    cwd = path("-cwd", Path(call["cwd"])) or Path(call["cwd"])
    env = {"PATH": CLEAN_PATH, "HOME": call["env"].get("HOME", user.pw_dir), "USER": user.pw_name}
    if site.quirks.inherits_environment:
        env.update(call["env"])
    env.update(
        JH_JOBID=str(number),
        JH_JOBNAME=f"{name}[{index}]" if index and not site.quirks.index_in_id else name,
        JH_QUEUE=options["-q"],
        JH_HOSTS=" ".join(f"{host} {slots}" for host, slots in hosts),
        JH_SUB_CWD=call["cwd"],
        JH_SUB_HOST="login1",
        JH_JOB_OUTFILE=str(path("-o", cwd) or ""),
    )
    if index and site.quirks.version >= (6, 2):
        env.update(JH_ARRAY_JOBID=str(number), JH_ARRAY_JOBINDEX=str(index))
    if (gpus := int(options.get("-gpgpu", "0").split()[0])) and site.quirks.version >= (6, 3):
        here = gpus if site.quirks.gpus_per_host else -(-gpus // len(hosts))
        env["JH_GPU_RANK"] = ",".join(map(str, range(here)))
    if "-E" in options or "-Ep" in options:
        command = f"({options.get('-E', ':')}) || exit\n({command})\nc=$?\n({options.get('-Ep', ':')})\nexit $c"
    else:
        # The shell outlives a TERM, or the job would lose its time to clean up.
        command = f"trap : TERM\n{command}"
    return Job(
        f"{number}[{index}]" if index else str(number),
        name,
        request,
        argv=["/bin/sh", "-c", command],
        env=env,
        cwd=cwd,
        stdin=path("-i", cwd),
        stdout=path("-o", cwd),
        stderr=path("-e", cwd),
        uid=call["uid"],
        time_limit=int(options.get("-W", 0)) * site.minute,
        memory_limit=int(options.get("-M", 0)) * 2**20,
        held="-H" in options,
        notes={
            "number": number,
            "index": index,
            "user": user.pw_name,
            "hosts": hosts,
            "labels": {**options, "-J": name},
            "summary": call["env"].get("JH_JOB_NO_SUMMARY_OUT") != "Y",
        },
    )
