"""A stage folder's index of job names, and the logs to which it leads."""

import json
import re
from collections.abc import Sequence
from typing import NamedTuple

from airflow_hpc_provider._core.model.slots import Slots
from airflow_hpc_provider._core.staging import layout
from airflow_hpc_provider._core.staging.packs import events
from airflow_hpc_provider._core.transports.base import Sink, Transport
from airflow_hpc_provider._core.transports.shell import join, quote
from airflow_hpc_provider.exceptions import HpcError

_BEFORE_SLOT = f"\t{layout.job_dir(0)[:-1]}"
# A name's new line takes the place of its old one.
_MERGE = r"""awk -F '\t' 'NR == FNR { new[$1]; next } !($1 in new)'"""
# Reads plans, and prints the attempt and the exit record that each has for the slot.
_ATTEMPTS = r"""FNR == 1 { attempt = $1 }
FNR == 2 { token = substr(FILENAME, 1, length(FILENAME) - length("plan")) }
FNR == 2 { for (at = 1; at <= NF; at++) if ($at == slot) print attempt, token "ends/" at }"""


class Log(NamedTuple):
    path: str
    offset: int = 0
    #: None for all that the file has.
    size: int | None = None


def merging(revision: str) -> str:
    """Shell text, for the stage folder, that moves a revision's own lines into the index. Jobs can run without that."""
    new, index = f"{layout.revision_dir(revision)}/{layout.INDEX}", layout.INDEX
    merged = f"{{ {_MERGE} {new} {index} && cat {new}; }} >{index}.$$ && mv -f {index}.$$ {index}"
    return f"[ ! -s {new} ] || if [ -e {index} ]; then {merged}; rm -f {new} {index}.$$; else mv {new} {index}; fi"


async def slots_of(transport: Transport, roots: Sequence[str], name: str) -> dict[str, int]:
    """By stage folder, for those that have a job of this name."""
    paths, start = (f"{root}/{layout.INDEX}" for root in roots), name + _BEFORE_SLOT
    reply = await transport.run(
        f"printf '%s\\0' {join(paths)} | LC_ALL=C xargs -0 grep -aHF -e {quote(start)} /dev/null 2>/dev/null"
    )
    text = reply.out.decode(errors="surrogateescape")
    rows = (line.partition(f"/{layout.INDEX}:{start}") for line in text.split("\n"))
    return {root: int(slot) for root, found, slot in rows if found and slot.isdecimal()}


async def matching(transport: Transport, root: str, words: Sequence[str], named: int) -> tuple[Slots, dict[int, str]]:
    """The jobs whose names hold all of these words, in either case of ASCII's letters, and the first ones' names."""
    patterns = (re.sub(r"[.*^$\[\\]", r"\\\g<0>", word) + ".*\t" for word in words)
    searches = "".join(f" | grep -ai -e {quote(each)}" for each in patterns)
    shortened = f"awk -F / 'NR <= {named} {{ print; next }} {{ print $NF }}'"
    lines = (await _in_index(transport, root, f"cat{searches} | {shortened}")).splitlines()
    names = _names(lines[:named])
    return Slots([*names, *map(int, filter(bytes.isdigit, lines[named:]))]), names


async def names_in(transport: Transport, root: str, slots: Slots) -> dict[int, str]:
    pattern = f"{_BEFORE_SLOT}({'|'.join(map(str, slots))})$"
    return _names((await _in_index(transport, root, f"grep -aE -m {len(slots)} -e {quote(pattern)}")).splitlines())


def _names(lines: Sequence[bytes]) -> dict[int, str]:
    rows = (line.decode(errors="replace").rpartition(_BEFORE_SLOT) for line in lines)
    return {int(slot): name for name, _, slot in rows if slot.isdecimal()}


async def _in_index(transport: Transport, root: str, script: str) -> bytes:
    path = f"{root}/{layout.INDEX}"
    reply = await transport.run(f"export LC_ALL=C; {{ {script}; :; }} <{quote(path)}")
    if reply.code:
        raise HpcError(f"{transport.where}:{path} cannot be read: {reply.complaint}.")
    return reply.out


async def logs_of(transport: Transport, root: str, slot: int, stream: str) -> dict[int, Log]:
    """By attempt. That of a packed job which has ended is a piece of its runner's log."""
    suffix = layout.log(slot, 0, stream).rpartition(".")[2]
    reply = await transport.run(
        f"cd {quote(root)} || exit; shopt -s nullglob\n"
        f'for file in {layout.job_dir(slot)}/*.{suffix}; do [ ! -f "$file" ] || echo "$file"; done\n'
        f"awk -v slot={slot} {quote(_ATTEMPTS)} /dev/null {layout.plan('*')} |\n"
        "while read -r attempt record; do\n"
        '    if [ -e "$record" ] || compgen -G "$record-*" >/dev/null; then echo "$attempt"; fi\n'
        "done\n"
        f"LC_ALL=C grep -aH '^end [0-9a-f]* {slot} ' /dev/null {layout.run_dir('*')}/*.events |\n"
        "while read -r runner token rest; do\n"
        f"""    printf '%s %s %s\\t%s\\n' "$runner" "$token" "$rest" "$(cat {layout.queue_dir('"$token"')}/plan)"\n"""
        "done"
    )
    logs: dict[int, Log] = {}
    for line in reply.text.splitlines():
        event, _, plan = line.partition("\t")
        runner, _, event = event.partition(".events:")
        if line.isdecimal():
            # The wrapper removes a log that has stayed empty.
            logs.setdefault(int(line), Log("/dev/null"))
        elif (attempt := runner.rpartition("/")[2].removesuffix(f".{suffix}")).isdecimal() and not event:
            logs[int(attempt)] = Log(f"{root}/{runner}")
        for ending in events.endings(event.encode()) if plan else ():
            offset, size = ending.places[4:6] if stream == "stdout" else ending.places[6:]
            if size >= 0:
                logs[json.loads(plan)["attempt"]] = Log(f"{root}/{runner}.log", offset, size)
    return logs


async def stream_log(transport: Transport, log: Log, sink: Sink) -> None:
    end = "" if log.size is None else f" | head -c {log.size}"
    reply = await transport.run(f"exec <{quote(log.path)} || exit; tail -c +{log.offset + 1}{end}", sink=sink)
    if reply.code:
        raise HpcError(f"{transport.where}:{log.path} cannot be read: {reply.complaint}.")
