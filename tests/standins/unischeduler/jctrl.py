"""``jctrl``: kill, stop, resume, requeue, peek and clean."""

import signal

from tests.standins.unischeduler.arguments import Refusal, Reply, addressed, filtered, parse
from tests.standins.unischeduler.listings import in_queue


def jctrl(site, call):
    action, *words = call["args"] or [""]
    if action not in ("kill", "stop", "resume", "requeue", "peek", "clean"):
        raise Refusal(f"jctrl: unknown subcommand <{action}>.")
    options, ids = parse(words, flags="-f" if action == "kill" else "", values="-J -q -u")
    if not ids and "-J" not in options:
        raise Refusal("A job ID is required.")
    candidates, reply = filtered(in_queue(site), options), Reply()
    targets = [(word, candidates if word == "0" else addressed(candidates, word)) for word in ids or ["0"]]
    for word, jobs in targets:
        live = [job for job in jobs if job.state != "ended"]
        if not jobs:
            reply.err += f"Job <{word}> is not found\n"
            reply.code = reply.code or site.quirks.not_found_code
        elif action == "requeue":
            for job in jobs:
                site.requeue(job.id)
        elif action == "clean":
            for job in jobs:
                job.forgotten = not any(other.request is job.request for other in site.live_jobs())
        elif not live:
            reply.err += f"Job <{word}>: Job has already finished\n"
            reply.code = reply.code or site.quirks.kill_ended_code
        elif action == "peek":
            if not (live[0].started_at and live[0].stdout and live[0].stdout.exists()):
                raise Refusal(f"Job <{word}>: Job has no output yet")
            reply.out += "<< output from stdout >>\n" + live[0].stdout.read_text(errors="surrogateescape")
        elif action == "kill":
            for job in live:
                job.notes["force"] = "-f" in options
                site._stop(job, "killed")
            if site.quirks.kill_reply:
                reply.out += site.quirks.kill_reply.format(id=word) + "\n"
        else:
            for job in live:
                job.held = action == "stop"
                job.send_signal(signal.SIGSTOP if job.held else signal.SIGCONT)
    site._dispatch()
    return reply
