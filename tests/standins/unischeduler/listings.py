"""``jjobs`` and ``jhist``."""

import itertools
import re
import time

from tests.standins.unischeduler.arguments import Refusal, Reply, addressed, filtered, parse

_ROW = "{:<7} {:<7} {:<5} {:<10} {:<11} {:<11} {:<10} {:<12} {}\n"
_HEADER = _ROW.format("JOBID", "USER", "STAT", "QUEUE", "FROM_HOST", "EXEC_HOST", "JOB_NAME", "SUBMIT_TIME", "ORDER")
_STATES = {
    "-d": ("DONE", "EXIT"),
    "-e": ("EXIT",),
    "-p": ("PEND", "PSUSP"),
    "-r": ("RUN",),
    "-s": ("PSUSP", "USUSP", "SSUSP"),
}


def state(job):
    if job.forced_state:
        return job.forced_state
    if job.state == "ended" or job.notes.get("force"):
        return "DONE" if job.succeeded else "EXIT"
    if job.state == "queued":
        return "PSUSP" if job.held else "PEND"
    return "USUSP" if job.held else "RUN"


def in_queue(site):
    oldest = time.time() - site.quirks.ended_visible_seconds
    return [
        job
        for job in site.jobs.values()
        if not job.forgotten and (job.state != "ended" or job.forced_state or job.ended_at > oldest)
    ]


def jjobs(site, call):
    custom = site.quirks.version >= (6, 0)
    options, ids = parse(call["args"], flags="-a -d -p -r -s -w -l -A", values="-J -Jd -u -q -P" + " -o" * custom)
    jobs, reply = _select(site, in_queue(site), options, ids, site.quirks.ended_by_id)
    if ids and site.quirks.gone == "header":
        unknown = [word for word in ids if not addressed(site.jobs.values(), word)]
        reply.err = "".join(f"Job <{word}> is not found\n" for word in unknown)
        reply.code = reply.code if unknown else 0
    layout = options.get("-o") or (custom and call["env"].get("JH_JJOBS_FORMAT"))
    rows = _rows(site, jobs, merge=not any("[" in word for word in ids))
    if "-l" in options:
        reply.out = _long(site, jobs)
    elif "-A" in options:
        reply.out = _array_summary(jobs)
    elif layout:
        reply.out = _custom(site, rows, layout)
    else:
        reply.out = _table(site, rows, options)
    if reply.err and not jobs:
        reply.out = ""
    return reply


def jhist(site, call):
    options, ids = parse(call["args"], flags="-a -d -e -p -r -s -w -l", values="-J -Jd -u -q -P -S -n")
    # Forgotten jobs are in the older event logs, which only -n 0 searches.
    jobs = [job for job in site.jobs.values() if options.get("-n") == "0" or not job.forgotten]
    if "-S" in options:
        if not re.fullmatch(r"(\d{4}-\d\d-\d\d( \d\d:\d\d:\d\d)?(,|$)){2}", options["-S"]):
            raise Refusal("Bad time specification.")
        first, last = options["-S"].split(",")
        jobs = [job for job in jobs if first <= _when(job.submitted_at, "%F %T")]
        jobs = [job for job in jobs if _when(job.submitted_at, "%F %T")[: len(last)] <= last]
    jobs, reply = _select(site, jobs if site.keeps_history else [], options, ids, ended_by_id=True)
    rows = _rows(site, jobs, merge=False)
    if "-l" in options:
        reply.out = _long(site, jobs)
    elif jobs and site.quirks.history_has_state:
        reply.out = _table(site, rows, options)
    elif jobs:
        reply.out = "Summary of time in seconds spent in various states:\nJOBID   USER    JOB_NAME  PEND    RUN\n"
        for job, job_id, name in rows:
            end = job.ended_at or time.time()
            start = job.started_at or end
            times = f"{start - job.submitted_at:<7.0f} {end - start:.0f}"
            reply.out += f"{job_id:<7} {job.notes['user']:<7} {_cut(site, name, options):<9} {times}\n"
    return reply


def ending(site, job):
    if job.exit_code == 0 and not job.cause:
        return "Done successfully."
    return site.quirks.exit_wording.format(code=job.exit_code or 130)


def _select(site, jobs, options, ids, ended_by_id):
    if wanted := [word for option, words in _STATES.items() if option in options for word in words]:
        jobs = [job for job in jobs if state(job) in wanted]
    elif "-a" not in options and not (ids and ended_by_id):
        jobs = [job for job in jobs if state(job) not in _STATES["-d"]]
    jobs = filtered(jobs, options)
    if not ids:
        missing = f"Job <{options['-J']}> is not found" if "-J" in options else "No job found"
        return jobs, Reply() if jobs else Reply(err=missing + "\n", code=site.quirks.not_found_code)
    found = {word: addressed(jobs, word) for word in ids}
    jobs = list(dict.fromkeys(itertools.chain(*found.values())))
    err = "".join(f"Job <{word}> is not found\n" for word in ids if not found[word])
    code = site.quirks.mixed_code if jobs else site.quirks.not_found_code
    return jobs, Reply(err=err, code=code if err else 0)


def _rows(site, jobs, merge):
    """Each row's job, id and name, with an array's pending elements in one row."""
    groups = {}
    for job in jobs:
        pending = merge and job.notes["index"] and state(job) == "PEND" and not job.runs
        groups.setdefault(job.notes["number"] if pending else job.id, []).append(job)
    rows = []
    for group in groups.values():
        job, spans = group[0], []
        for _, run in itertools.groupby(enumerate(group), lambda pair: pair[1].notes["index"] - pair[0]):
            indexes = [each.notes["index"] for _, each in run]
            spans.append(f"{indexes[0]}-{indexes[-1]}" if indexes[1:] else str(indexes[0]))
        suffix = f"[{','.join(spans)}]" if job.notes["index"] else ""
        number = str(job.notes["number"])
        rows.append((job, number + suffix, job.name) if site.quirks.index_in_id else (job, number, job.name + suffix))
    return rows


def _hosts(job):
    return [f"{slots}*{host}" if slots > 1 else host for host, slots in job.notes["hosts"] if job.started_at]


def _when(moment, form):
    return time.strftime(form, time.localtime(moment))


def _cut(site, name, options):
    return "*" + name[-9:] if len(name) > 10 and site.quirks.cuts_names and "-w" not in options else name


def _table(site, rows, options):
    text, positions = _HEADER, itertools.count(1)
    for job, job_id, name in rows:
        hosts = _hosts(job)
        if "-w" in options or not site.quirks.continuation_lines or not hosts:
            hosts = [":".join(hosts)]
        start = job_id, job.notes["user"], state(job), job.request["options"]["-q"], "login1", hosts[0]
        position = next(positions) if state(job) == "PEND" else "-"
        text += _ROW.format(*start, _cut(site, name, options), _when(job.submitted_at, "%b %d %H:%M"), position)
        text += "".join(f"{'':45}{host}\n" for host in hosts[1:])
        if "-p" in options:
            text += " Not enough job slots: 2 hosts;\n"
    return text


def _custom(site, rows, layout):
    delimiter = re.search(r"delimiter=(['\"])(.)\1", layout)
    known = ["jobid", "stat", "from_host", "exec_host"]
    if site.quirks.extra_fields == "known":
        known += ["job_name", "exit_code"]
    columns = []
    for word in layout.replace(delimiter[0] if delimiter else "", "").split():
        if not (match := re.fullmatch(r"(\w+)(?::(-?)(\d*))?", word)) or match[1].lower() not in known:
            raise Refusal(f"<{word}> in the format is not a valid field name.")
        columns.append((known.index(match[1].lower()), match[2], int(match[3] or 0)))
    records = [[field.upper() for field in known]]
    for job, job_id, name in rows:
        records.append([job_id, state(job), "login1", ":".join(_hosts(job)), name, job.exit_code])

    def cell(value, right, width):
        text = str(value or "-")[: width or None]
        return text.rjust(width) if right else text.ljust(width)

    between = delimiter[2] if delimiter else " "
    return "".join(between.join(cell(r[i], *shape) for i, *shape in columns) + "\n" for r in records)


def _array_summary(jobs):
    states = ["PEND", "DONE", "RUN", "EXIT", "SSUSP", "USUSP", "PSUSP"]
    lines = [["JOBID", "ARRAY_SPEC", "OWNER", "NJOBS", *states]]
    for number, group in itertools.groupby(jobs, lambda job: job.notes["number"]):
        group = list(group)
        if group[0].notes["index"]:
            counts = [sum(state(job) == word for job in group) for word in states]
            lines.append([number, group[0].request["options"]["-J"], group[0].notes["user"], len(group), *counts])
    return "".join(" ".join(f"{word:<7}" for word in line) + "\n" for line in lines)


def _long(site, jobs):
    records = []
    for job in jobs:
        lines = [
            f"Job <{job.id}>, Job Name <{job.name}>, User <{job.notes['user']}>, Project <default>, "
            f"Status <{state(job)}>, Queue <{job.request['options']['-q']}>"
        ]
        events = [
            (job.submitted_at, f"Submitted from host <login1>, CWD <{job.request['cwd']}>;"),
            (job.started_at, f"Started on <{'> <'.join(_hosts(job))}>;"),
            (job.ended_at, ending(site, job)),
        ]
        lines += [f"{_when(moment, '%a %b %d %H:%M:%S')}: {text}" for moment, text in events if moment]
        wrapped = [[line[:79], *(" " * 21 + line[i : i + 58] for i in range(79, len(line), 58))] for line in lines]
        records.append("\n" + "\n".join(itertools.chain(*wrapped)) + "\n")
    return ("-" * 78 + "\n").join(records)
