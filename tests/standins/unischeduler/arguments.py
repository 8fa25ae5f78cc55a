"""What the four commands share: options, job selection and replies."""

import re
from dataclasses import dataclass
from fnmatch import fnmatchcase


class Refusal(Exception):
    """Printed on standard error, with exit code 255."""


@dataclass
class Reply:
    out: str = ""
    err: str = ""
    code: int = 0


def parse(words, *, flags, values):
    """The leading options, of which the first of a repeated one wins, and the words after them."""
    options, words = {}, list(words)
    while words and words[0].startswith("-"):
        option = words.pop(0)
        if option in flags.split():
            options.setdefault(option, True)
        elif option not in values.split():
            raise Refusal(f"Illegal option {option}.")
        elif not words or not words[0]:
            raise Refusal(f"Option {option} requires an argument.")
        else:
            options.setdefault(option, words.pop(0))
    return options, words


def addressed(jobs, word):
    """The jobs that ``7``, ``7[3]`` or ``7[1-3,9]`` names."""
    match = re.fullmatch(r"(\d+)(?:\[(\d+(?:-\d+)?(?:,\d+(?:-\d+)?)*)\])?", word)
    if not match:
        raise Refusal(f"{word}: Illegal job ID.")
    jobs = [job for job in jobs if job.notes["number"] == int(match[1])]
    if not match[2]:
        return jobs
    spans = [[int(end) for end in span.split("-")] for span in match[2].split(",")]
    return [job for job in jobs if any(span[0] <= job.notes["index"] <= span[-1] for span in spans)]


def filtered(jobs, options):
    for option in ("-J", "-Jd", "-q", "-P"):
        if option in options:
            pattern = options[option].replace("[", "[[]")
            jobs = [job for job in jobs if fnmatchcase(job.notes["labels"].get(option, ""), pattern)]
    return [job for job in jobs if options.get("-u", "all") in ("all", job.notes["user"])]
