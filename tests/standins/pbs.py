"""A stand-in for OpenPBS's commands, or Torque's. It follows their sources, and refuses what it does not model."""

import contextlib
import getopt
import os
import re
import shutil
import time
from pathlib import Path

from tests.standins import CLEAN_PATH, Job
from tests.standins.commands import USER, CommandStandIn, Failure, indexes

SERVER = "headnode-with-a-long-name.example.org"
UNKNOWN, FINISHED, NO_HISTORY, INVALID = 15001, 15139, 15140, 15004
_CHUNK = {"ncpus", "mem", "ngpus", "mpiprocs", "ompthreads", "model"}
_KILLS = {"timeout": ("walltime 61 exceeded limit 60", -29, -11), "memory": ("mem 9kb exceeded limit 1kb", -27, -10)}
_ENDS = {92: "finished", 93: "failed", 91: "terminated"}


class PbsStandIn(CommandStandIn):
    """Ids in ``jobs`` are ``"101"`` and ``"101[3]"``. A submission is a dict of ``options``, ``limits`` and more.

    A test may set ``history`` (``job_history_enable``, or Torque's ``keep_completed``), ``max_array_size`` and
    ``knows_throttles``. Jobs start in ``home`` with a clean environment, and their output is delivered as they end.
    Limits on time and memory are not enforced: see `evict`.
    """

    COMMANDS = ("qsub", "qstat", "qdel", "qalter", "qhold", "qrls", "qselect")
    LOST = ("qsub: End of File", 1)
    REFUSED = ("qsub: Access to queue is denied", 15025 % 256)
    DOWN = (f"Connection refused\nqstat: cannot connect to server {SERVER} (errno=15010)", 255)

    def __init__(self, *, torque=False, history=True, **options):
        super().__init__(**options)
        self.torque, self.history, self.release = torque, history, "23.06.06"
        self.queues, self.max_array_size, self.knows_throttles = ["workq", "gpu"], 10000, True

    def qsub(self, call):
        pairs, (script,) = _parse(
            call, "A:d:e:hj:l:m:N:o:q:r:S:t:v:VW:" if self.torque else "A:e:hj:J:k:l:m:N:o:P:q:r:S:v:VW:"
        )
        options, text = dict(pairs), Path(call["cwd"], script).read_bytes()
        assert b"#PBS" not in text, "Directives are not modelled"
        limits, extra, variables = (
            dict(item.partition("=")[::2] for key, value in pairs if key == wanted for item in value.split(","))
            for wanted in ("-l", "-W", "-v")
        )
        if "depend" in extra:
            extra["depend"] = [value for key, value in pairs if value.startswith("depend=")][-1].removeprefix("depend=")
        if not re.fullmatch(r"[\w+.-]{1,236}", options.setdefault("-N", Path(script).name), re.ASCII):
            raise Failure("qsub: illegal -N value\nusage: qsub [-a date_time] ...", 2)
        if options.get("-q", "workq") not in self.queues:
            raise Failure("qsub: Unknown queue", 15018)
        self._check_limits(limits)
        elements, limit = self._array(options)
        if not self._has_room(len(elements)):
            full = (
                "Maximum number of jobs already in queue for user"
                if self.torque
                else "would exceed complex's per-user limit"
            )
            raise Failure(f"qsub: {full}", 15046)
        number, self.next_id = self.next_id, self.next_id + 1
        (copy := self.spool / f"{number}.SC").write_bytes(text)
        copy.chmod(0o700)
        variables = (call["env"] if "-V" in options else {}) | {"PBS_O_WORKDIR": call["cwd"]} | variables
        request = {"options": options, "limits": limits, "limit": limit, "variables": variables, "args": call["args"]}
        request["after"] = self._parents(extra.get("depend"))
        jobs = [self._job(number, index, request, copy) for index in elements]
        if request["after"] is None:
            # The server takes the job, then finds no such parent and aborts it.
            for job in jobs:
                self._stop(job, "killed")
        self._enqueue(*jobs)
        return f"{number}{'' if elements == [None] else '[]'}.{SERVER}\n"

    def qstat(self, call):
        if call["args"] == ["--version"]:
            return ("", "Version: 6.1.3\nCommit: 0\n", 0) if self.torque else f"pbs_version = {self.release}\n"
        pairs, ids = _parse(call, "BfQtu:" if self.torque else "BfQtu:wx")
        options = dict(pairs)
        if "-B" in options:
            names = (
                ("keep_completed", "max_job_array_size") if self.torque else ("job_history_enable", "max_array_size")
            )
            kept = {names[0]: "300" if self.torque else "True"} if self.history else {}
            server = {"default_queue": "workq", **kept, names[1]: self.max_array_size, "pbs_version": self.release}
            return _record(f"Server: {SERVER}", server, True)
        if "-Q" in options:
            return "".join(_record(f"Queue: {name}", {"enabled": "True"}, True) for name in self.queues)
        past = "-x" in options or self.torque
        if "-x" in options and not self.history:
            raise Failure("qstat: PBS is not configured to maintain job history", NO_HISTORY)
        jobs, err, code = [] if ids else [job for job in self.jobs.values() if self._shown(job, past)], "", 0
        for word in ids:
            try:
                jobs += self._find("qstat", word, past)
            except Failure as failure:
                err, code = f"{err}{failure.args[0]}\n", failure.args[1]
        if "-f" not in options or ("-u" in options and "-w" not in options and not self.torque):
            return "".join(f"{f'{job.id}.{SERVER}'[:15]}* {USER} {self._letter(job)}\n" for job in jobs), err, code
        out, zone = (
            "",
            time.gmtime if call["env"].get("TZ", "").startswith("UTC") else lambda at: time.gmtime(at + 7200),
        )
        for job in jobs:
            if job.id.endswith("]") and job is self._family(job.notes["number"])[0] and (ids or "-t" not in options):
                out += _record(
                    f"Job Id: {job.notes['number']}[].{SERVER}", self._common(job) | {"job_state": "B"}, True
                )
            if "-t" in options or job.notes["index"] is None:
                out += _record(f"Job Id: {job.id}.{SERVER}", self._attributes(job, zone), "-w" in options)
        return out, err, code

    def qdel(self, call):
        pairs, ids = _parse(call, "t:" if self.torque else "")
        some, failure = indexes(pairs[0][1]) if pairs else None, None
        for word in ids:
            try:
                for job in self._find("qdel", word):
                    if some is None or job.notes["index"] in some:
                        self._stop(job, "killed")
            except Failure as error:
                failure = error
        if failure:
            raise failure
        return ""

    def qalter(self, call):
        ((_, value),), (word,) = _parse(call, "t:" if self.torque else "W:")
        limit = re.fullmatch(r"%(\d+)" if self.torque else r"max_run_subjobs=(\d+)", value)
        if not limit or not word.endswith("[]"):
            raise Failure("qalter: Attribute has to be set on an array job", 15231)
        self._find("qalter", word)[0].request["limit"] = int(limit[1])
        return ""

    def qhold(self, call, held=True):
        for word in call["args"]:
            if re.search(r"\[\d", word):
                raise Failure(f"{call['name']}: Invalid request {word}", INVALID)
            for job in self._find(call["name"], word):
                job.held = held
        return ""

    def qrls(self, call):
        return self.qhold(call, held=False)

    def qselect(self, call):
        name = dict(_parse(call, "N:u:")[0])["-N"]
        return "".join(f"{job.id}.{SERVER}\n" for job in self.live_jobs() if job.name == name)

    def _check_limits(self, limits):
        known = {"nodes", "procs", "pmem"} if self.torque else {"nodes", "select", "place", "ncpus", "ngpus"}
        chunks = set(re.findall(r"(\w+)=", limits.get("select", "")))
        if unknown := (limits.keys() - known - {"mem", "walltime"}) | (chunks - _CHUNK):
            raise Failure(f"qsub: Unknown resource: {min(unknown)}", 15035)
        if limits.keys() & {"select", "place"} and (mixed := limits.keys() & {*_CHUNK, "nodes"}):
            raise Failure(
                f'qsub: "-lresource=" cannot be used with "select" or "place", resource is: {min(mixed)}', 15128
            )
        sizes = re.findall(r"\bmem=([^:+]*)", f"{limits.get('select', '')}:mem={limits.get('mem', 1)}")
        sized = all(re.fullmatch(r"(?i)\d+([kmgt]?[bw]|[kmgt])?", size) for size in sizes)
        if not sized or not re.fullmatch(r"\d+(:\d+){0,2}", limits.get("walltime", "1")):
            raise Failure("qsub: Illegal attribute or resource value", 15014)

    def _array(self, options):
        if not (text := options.get("-t" if self.torque else "-J")):
            return [None], None
        array = re.fullmatch(r"([\d,-]+)(?:%(\d+))?" if self.torque else r"(\d+-\d+(?::\d+)?)(?:%(\d+))?", text)
        if not array or (array[2] and not self.knows_throttles) or (len(indexes(array[1])) < 2 and not self.torque):
            raise Failure("qsub: illegal -J value\nusage: qsub [-a date_time] ...", 2)
        if len(indexes(array[1])) > self.max_array_size:
            raise Failure("qsub: Array job exceeds server or queue size limit", 15138)
        return indexes(array[1]), array[2] and int(array[2])

    def _parents(self, depend):
        """None if one is unknown."""
        parents = []
        for kind, *ids in (each.split(":") for each in depend.split(",")) if depend else ():
            for word in ids:
                wanted = "afteranyarray" if self.torque and word.endswith("[]") else "afterany"
                if kind != wanted or re.search(r"\[\d", word):
                    raise Failure("qsub: illegal -W value", 2)
                try:
                    parents += self._find("qsub", word, past=True)
                except Failure:
                    return None
        return parents

    def _job(self, number, index, request, script):
        name, options = f"{number}" if index is None else f"{number}[{index}]", request["options"]
        env = {"PATH": CLEAN_PATH, "HOME": os.environ["HOME"], **request["variables"], "PBS_JOBID": f"{name}.{SERVER}"}
        if index is not None:
            env["PBS_ARRAYID" if self.torque else "PBS_ARRAY_INDEX"] = str(index)
        job = Job(name, options["-N"], request, [str(script)], env, Path(options.get("-d", self.home)))
        job.held, job.notes = "-h" in options, {"number": number, "index": index}
        job.stdout = self.spool / f"{name}.OU"
        job.stderr = None if options.get("-j") == "oe" else self.spool / f"{name}.ER"
        return job

    def _may_start(self, job):
        return not job.held and self._below_limit(job) and all(each.state == "ended" for each in job.request["after"])

    def _finish(self, job):
        if job.cause in _KILLS:
            with (job.stderr or job.stdout).open("a") as errors:
                errors.write(f"=>> PBS: job killed: {_KILLS[job.cause][0]}\n")
        index, folder = job.notes["index"], job.request["variables"]["PBS_O_WORKDIR"]
        for stream, spooled in (("o", job.stdout), ("e", job.stderr)):
            if not spooled:
                continue
            usual, given = f"{job.name}.{stream}{job.notes['number']}", job.request["options"].get(f"-{stream}")
            path = Path(folder, (given or usual).split(":", 1)[-1])
            if path.is_dir():
                path /= usual if self.torque else f"{job.id}.{SERVER}{spooled.suffix}"
            if index is not None and self.torque:
                path = f"{path}-{index}"
            elif index is not None:
                path = str(path).replace("^array_index^", str(index)) if given else f"{path}.{index}"
            with contextlib.suppress(OSError):
                shutil.copyfile(spooled, path)
            spooled.unlink()

    def _shown(self, job, past):
        """OpenPBS lists a subjob for as long as its array lives."""
        family = [job] if self.torque else self._family(job.notes["number"])
        return any(each.state != "ended" for each in family) or (past and self.history and not job.forgotten)

    def _find(self, command, word, past=False):
        named = re.fullmatch(rf"(\d+)(\[(\d*)\]|\[(\d+-\d+)\])?(?:\.{SERVER})?", word)
        if not named or (named[4] and self.torque):
            raise Failure(f"{command}: illegally formed job identifier: {word}", 1)
        some = named[3] or named[4]
        family = [job for job in self._family(named[1]) if bool(named[2]) == (job.notes["index"] is not None)]
        jobs = [job for job in family if not some or job.notes["index"] in indexes(some)]
        if shown := [job for job in jobs if self._shown(job, past or self.torque)]:
            return shown
        if any(self._shown(job, True) for job in jobs):
            hint = "use -x or -H to obtain historical job information"
            raise Failure(f"{command}: {word}.{SERVER} Job has finished, {hint}", FINISHED)
        raise Failure(f"{command}: Unknown Job Id {'Error ' * self.torque}{word}.{SERVER}", UNKNOWN)

    def _letter(self, job):
        if job.state == "ended":
            return "C" if self.torque else "F" if job.notes["index"] is None else "X"
        waits = job.held or any(each.state != "ended" for each in job.request["after"])
        # OpenPBS holds the array, and shows its subjobs as queued.
        waits = waits and (self.torque or job.notes["index"] is None)
        return job.forced_state or ("R" if job.state == "running" else "H" if waits else "Q")

    def _common(self, job):
        variables = ",".join(f"{name}={value}".replace("\n", r"\n") for name, value in job.request["variables"].items())
        return {"Job_Name": job.name, "Job_Owner": f"{USER}@login1", "Variable_List": variables}

    def _attributes(self, job, zone):
        shown = self._common(job) | {"job_state": self._letter(job)}
        if job.state == "queued" and not job.held:
            shown["comment"] = "Not Running: Insufficient amount of resource: ncpus"
        if job.state != "ended":
            return shown
        stopped = job.cause and job.cause not in _KILLS
        substate = 91 if stopped else 93 if job.exit_code or job.cause else 92
        if job.notes["index"] is not None and not self.torque and not (self.history and job.runs):
            return shown | {"comment": f"Subjob {_ENDS[substate]}"}
        if not self.torque:
            by = f" by {'Scheduler' if job.cause == 'preempted' else USER}@{SERVER}" if stopped else ""
            shown |= {
                "substate": substate,
                "comment": f"Job run at Sat Jan 03 at 10:00 on (n1) and {_ENDS[substate]}{by}",
            }
        if job.runs:
            status = _KILLS[job.cause][1 + self.torque] if job.cause in _KILLS else job.exit_code
            names = ("exit_status", "start_time", "comp_time") if self.torque else ("Exit_status", "stime", "obittime")
            times = (time.asctime(zone(moment)) for moment in (job.started_at, job.ended_at))
            shown |= dict(zip(names, (271 if stopped and self.torque else status, *times), strict=True))
            shown |= {"resources_used.cput": "00:01:05", "resources_used.mem": "2048kb"}
        return shown


def _parse(call, letters):
    try:
        return getopt.getopt(call["args"], letters)
    except getopt.GetoptError as error:
        raise Failure(f"{call['name']}: invalid option -- '{error.opt}'\nusage: {call['name']} ...", 2) from None


def _record(head, attributes, wide):
    lines = [f"    {name} = {value}" for name, value in attributes.items()]
    folded = (line if wide else "\n\t".join(re.findall(".{1,70}", line)) for line in lines)
    return "\n".join([head, *folded, "", ""])
