"""A stand-in for LSF 10.1's commands. It follows IBM's reference, and refuses what it does not model."""

import contextlib
import json
import re
import signal
from pathlib import Path

from tests.standins import Job
from tests.standins.commands import USER, CommandStandIn, Failure, indexes

REASONS = {
    "killed": "TERM_OWNER: job killed by owner",
    "timeout": "TERM_RUNLIMIT: job killed after reaching LSF run time limit",
    "memory": "TERM_MEMLIMIT: job killed after reaching LSF memory usage limit",
    "preempted": "TERM_PREEMPT: job killed after preemption",
}
_SIZE = r"\d+(?:[KMGT]B?)?"
_SECTION = rf"span\[(?:hosts=1|ptile=\d+)\]|rusage\[\w+={_SIZE}(?:/host)?(?:[:,]\w+={_SIZE})*\]|select\[[^\]]+\]"
_VALUES = {
    "-n": r"[1-9]\d*",
    "-M": _SIZE,
    "-W": r"(\d+:)?\d+",
    "-R": rf"(?:(?:{_SECTION}) *)+",
    "-m": r"[\w.-]+(?:\+(?:[1-9]\d*)?)?(?: [\w.-]+(?:\+(?:[1-9]\d*)?)?)*",
    "-gpu": r"num=\d+(:\w+=\w+)*",
    **dict.fromkeys(["-J", "-q", "-P", "-o", "-oo", "-e", "-eo", "-w", "-cwd", "-alloc_flags"], ".+"),
}


class LsfStandIn(CommandStandIn):
    """Ids in ``jobs`` are ``"101"`` and ``"101[3]"``. A submission is a dict of ``options``, ``needs`` (-R) and more.

    After `forget` only bhist knows a job, and not even that without ``history``. Output is delivered as a job ends,
    after LSF's report. Limits on time and memory are not enforced: see `evict`.
    """

    limit_signal = signal.SIGUSR2

    COMMANDS = ("bsub", "bjobs", "bkill", "bhist", "bmod", "bstop", "bresume", "bparams", "bqueues")
    LOST = ("Failed in an LSF library call: Communication time out. Job not submitted.", 255)
    REFUSED = ("User cannot use the queue. Job not submitted.", 255)
    DOWN = ("Cannot connect to LSF. Please wait ...\nLSF is down. Please wait ...", 255)

    def __init__(self, **options):
        super().__init__(**options)
        self.queues, self.max_array_size, self.history = ["normal", "gpu"], 1000, True
        #: A job gets the first of those that it prefers most.
        self.hosts = ["n1", "n2", "n3"]

    def bsub(self, call):
        pairs, command = _parse(call, "-H -x -r -rn", _VALUES)
        assert command, "Scripts on standard input are not modelled"
        options, needs = dict(reversed(pairs)), [value for key, value in pairs if key == "-R"]
        if any(not re.fullmatch(_VALUES[key], value) for key, value in pairs if key in _VALUES):
            raise _refusal("Bad argument for option")
        if " ".join(needs).count("span[") > 1:
            raise _refusal("Bad resource requirement syntax")
        if (queue := options.get("-q", self.queues[0])) not in self.queues:
            raise _refusal(f"{queue}: No such queue")
        name = re.fullmatch(r"([^\[\]]+)(?:\[([\d,:-]+)\](?:%([1-9]\d*))?)?", options.get("-J", command[0]))
        if not name or 0 in (elements := indexes(name[2]) if name[2] else [None]):
            raise _refusal("Bad job name")
        if name[2] and max(elements) > self.max_array_size:
            raise _refusal("Job array index too large")
        host = self._host(options.get("-m"))
        if not self._has_room(len(elements)):
            assert call["env"].get("LSB_NTRIES") == "1", "bsub would sleep for a minute and try again"
            raise _refusal(f"User <{USER}>: Pending job threshold reached")
        parents = [self._parents(options.get("-w"), at, len(elements)) for at in range(len(elements))]
        number, self.next_id = self.next_id, self.next_id + 1
        request = {"options": options, "needs": needs, "command": " ".join(command), "limit": int(name[3] or 0)}
        jobs = []
        for index, after in zip(elements, parents, strict=True):
            env = call["env"] | {"LSB_JOBID": str(number), "LSB_JOBINDEX": str(index or 0)}
            env["LSB_MCPU_HOSTS"] = f"{host} {options.get('-n', 1)} "
            folder, argv = Path(call["cwd"], options.get("-cwd", "")), ["/bin/sh", "-c", request["command"]]
            job = Job(f"{number}[{index}]" if index else str(number), name[1], request, argv, env, folder)
            job.held, job.notes = "-H" in options, {"number": number, "index": index, "after": after}
            job.stdout = self.spool / f"{job.id}.out"
            job.stderr = self.spool / f"{job.id}.err" if options.keys() & {"-e", "-eo"} else None
            jobs.append(job)
        self._enqueue(*jobs)
        said = f"Job <{number}> is submitted to {'default ' * ('-q' not in options)}queue <{queue}>.\n"
        return "" if "BSUB_QUIET" in call["env"] else said

    def bjobs(self, call):
        if call["args"] == ["-V"]:
            return "", "IBM Spectrum LSF 10.1.0.14, Apr 20 2023\nCopyright International Business Machines Corp.\n", 0
        pairs, ids = _parse(call, "-a -p -json -noheader", ["-o"])
        options, missing = dict(pairs), [word for word in ids if not self._find(word)]
        jobs = [job for word in ids for job in self._find(word)] if ids else self.jobs.values()
        jobs = [job for job in jobs if not job.forgotten and (ids or "-a" in options or job.state != "ended")]
        fields = options["-o"].upper().split()
        records = [
            {field: self._fields(job)[field] for field in fields}
            for job in jobs
            if "-p" not in options or job.state == "queued"
        ]
        if "-json" in options:
            records += [{"JOBID": word, "ERROR": f"Job <{word}> is not found"} for word in missing]
            listing = json.dumps({"COMMAND": "bjobs", "JOBS": len(records), "RECORDS": records}, indent=2)
            return listing.replace("/", r"\/").replace('": ', '":') + "\n"
        lines = [fields] * ("-noheader" not in options) + [[each or "-" for each in job.values()] for job in records]
        errors = "".join(f"Job <{word}> is not found\n" for word in missing)
        return "".join(" ".join(line) + "\n" for line in lines), errors, 255 * bool(missing)

    def bhist(self, call):
        _, ids = _parse(call, "-l", ["-n"])
        jobs = [job for number in ids for job in self._family(number)] if self.history else []
        if not jobs:
            raise Failure("No matching job found", 255)
        records = []
        for job in jobs:
            lines = [f"Job <{job.id}>, Job Name <{job.name}>, User <{USER}>, Command <{job.request['command']}>"]
            events = ["Submitted from host <login1>, to Queue <normal>;", *["Starting (Pid 7);"] * job.runs]
            if job.state == "ended":
                ending = "Done successfully" if job.succeeded else f"Exited with exit code {job.exit_code or 130}"
                events.append(f"{ending}. The CPU time used is 65.0 seconds;")
                events += [f"Completed <exit>; {REASONS[job.cause]};"] if job.cause else []
            lines += [f"Sat Jan  3 10:00:00: {event}" for event in events]
            folded = (f"\n{' ' * 21}".join([line[:79], *re.findall(".{1,58}", line[79:])]) for line in lines)
            records.append("\n".join(["", *folded, "", "MEMORY USAGE:", "MAX MEM: 2 Mbytes;  AVG MEM: 1 Mbytes", ""]))
        return f"{'-' * 78}\n".join(records)

    def bkill(self, call):
        pairs, ids = _parse(call, "", ["-J"])
        if ids == ["0"]:
            ids = [job.id for job in self.live_jobs() if not pairs or job.name == pairs[0][1]]
        return self._control(ids, "is being terminated", lambda job: self._stop(job, "killed"))

    def bstop(self, call):
        def stop(job):
            assert job.state == "queued", "Suspending a running job is not modelled"
            job.held = True

        return self._control(call["args"], "is being stopped", stop)

    def bresume(self, call):
        return self._control(call["args"], "is being resumed", lambda job: setattr(job, "held", False))

    def bmod(self, call):
        ((_, limit),), (word,) = _parse(call, "", ["-J"])
        jobs = self._find(word)
        if not jobs or not jobs[0].notes["index"] or not re.fullmatch(r"%[1-9]\d*", limit):
            raise Failure(f"{'Bad job name' if jobs else 'No matching job found'}. Job not modified.", 255)
        jobs[0].request["limit"] = int(limit[1:])
        return f"Parameters of job <{word}> are being changed\n"

    def bparams(self, call):
        _parse(call, "-a", [])
        return f"\tCLEAN_PERIOD = 3600\n\tMAX_JOB_ARRAY_SIZE = {self.max_array_size}\n"

    def bqueues(self, call):
        _parse(call, "-w", ["-u"])
        rows = (f"{name:15} 30  Open:Active       -    -    -    -     0     0     0     0\n" for name in self.queues)
        return "QUEUE_NAME      PRIO STATUS          MAX JL/U JL/P JL/H NJOBS  PEND   RUN  SUSP\n" + "".join(rows)

    def _control(self, ids, words, act):
        out = err = ""
        for word in ids:
            jobs = self._find(word)
            err += "" if jobs else f"Job <{word}>: No matching job found\n"
            for job in jobs:
                if job.state == "ended":
                    err += f"Job <{job.id}>: Job has already finished\n"
                else:
                    act(job)
                    out += f"Job <{job.id}> {words}\n"
        return out, err, 255 * bool(err)

    def _host(self, candidates):
        words = (word.partition("+") for word in (candidates or " ".join(self.hosts)).split())
        levels = {name: int(level or bool(plus)) for name, plus, level in words}
        others = levels.pop("others", None)
        if not levels or levels.keys() - self.hosts:
            raise _refusal("Bad host name, host group name or cluster name")
        levels = {host: levels.get(host, others) for host in self.hosts}
        return max((host for host in levels if levels[host] is not None), key=levels.get)

    def _find(self, word):
        if not (named := re.fullmatch(r"([1-9]\d*)(?:\[([\d,-]+)\])?", word)):
            raise Failure(f"{word}: Illegal job ID.", 255)
        known = (job for job in self._family(named[1]) if not job.forgotten)
        return [job for job in known if not named[2] or job.notes["index"] in indexes(named[2])]

    def _parents(self, expression, at, size):
        """The jobs that the element at this place waits for."""
        parents = []
        for condition in expression.split("&&") if expression else ():
            if not (named := re.fullmatch(r" *\(?ended\((\d+(?:\[\d+\])?)(\[\*\])?\)\)? *", condition)):
                raise _refusal("Dependency condition syntax error")
            if not (jobs := self._find(named[1])):
                raise _refusal(f"{named[1]}: No matching job found")
            if named[2] and len(jobs) != size:
                raise _refusal("Dependent arrays must be the same size")
            parents += [jobs[at]] if named[2] else jobs
        return parents

    def _waits(self, job):
        return any(parent.state != "ended" for parent in job.notes["after"])

    def _may_start(self, job):
        return not job.held and not self._waits(job) and self._below_limit(job)

    def _fields(self, job):
        state = {"queued": "PSUSP" if job.held else "PEND", "running": "RUN"}.get(job.state)
        why = "Job dependency condition not satisfied;" if self._waits(job) else "Not enough job slot(s): 4 hosts;"
        return {
            "JOBID": str(job.notes["number"]),
            "JOBINDEX": str(job.notes["index"] or 0),
            "STAT": job.forced_state or state or ("DONE" if job.succeeded else "EXIT"),
            "EXIT_CODE": str(job.exit_code or "") if not state else "",
            "EXIT_REASON": "" if state else REASONS.get(job.cause, ""),
            "PEND_REASON": why if state == "PEND" else "",
            "NALLOC_SLOT": job.request["options"].get("-n", "1") if job.runs else "",
            "CPU_USED": "65.0 second(s)" if job.runs else "",
            "MAX_MEM": "2 Mbytes" if job.runs else "",
            "COMMAND": job.request["command"],
        }

    def _finish(self, job):
        options, number = job.request["options"], str(job.notes["number"])
        why = f"{REASONS[job.cause]}.\n" if job.cause in REASONS else ""
        report = f"Sender: LSF System <lsfadmin@n1>\n\n{why}Resource usage summary:\n\nThe output (if any) follows:\n\n"
        for key, spooled, first in (("-o", job.stdout, report), ("-e", job.stderr, "")):
            if spooled and (given := options.get(f"{key}o") or options.get(key)):
                path = job.cwd / given.replace("%J", number).replace("%I", str(job.notes["index"] or 0))
                path = path / f"{number}{spooled.suffix}" if path.is_dir() else path
                with contextlib.suppress(OSError), path.open("wb" if f"{key}o" in options else "ab") as file:
                    file.write(first.encode() + spooled.read_bytes())
            if spooled:
                spooled.unlink()


def _parse(call, flags, valued):
    pairs, words = [], list(call["args"])
    while words and words[0].startswith("-"):
        option = words.pop(0)
        if option not in flags.split() and (option not in valued or not words):
            raise Failure(f"{call['name']}: illegal option -- {option[1:]}\nUsage: {call['name']} [-h] [-V] ...", 255)
        pairs.append((option, words.pop(0) if option in valued else True))
    return pairs, words


def _refusal(words):
    return Failure(f"{words}. Job not submitted.", 255)
