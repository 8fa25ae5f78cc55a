"""Makes the folders of a job's own log files, without which a scheduler fails the job and says nothing."""

import contextlib
import posixpath
import re
import shlex

from airflow_hpc_provider._core.schedulers.batch.dialect import Launch
from airflow_hpc_provider._core.transports.shell import quote

_OPTION = re.compile(r"(?:--(output|error|chdir|job-name|out|err|job)(?:=|$)|-(cwd$|[oeDJ]))(.*)")
_MEANING = {"o": "out", "e": "err", "D": "chd", "cwd": "chd", "J": "job"}


def make_log_folders(launch: Launch) -> str:
    """Shell text for the submit directory. A folder that only the nodes can make is no reason to stop."""
    words: list[str] = []
    for line in (launch.job and launch.job.header) or ():
        with contextlib.suppress(ValueError):
            # A header holds its bytes as Latin-1.
            words += shlex.split(line.encode("latin-1").decode(errors="surrogateescape")[1:], comments=True)
    for key, value in launch.request.options.items():
        name = key.lstrip("-").replace("_", "-")
        words += [f"-{name}" if name in _MEANING else f"--{name}", str(value)]
    given = {"job": (launch.job and launch.job.script_name) or launch.name}
    for word, following in zip(words, [*words[1:], ""], strict=False):
        if option := _OPTION.fullmatch(word):
            given[_MEANING.get(option[2]) or option[1][:3]] = option[3] or following

    folders = set()
    for file in filter(None, (given.get("out"), given.get("err"))):
        path = posixpath.join(given.get("chd", ""), file.replace("%x", given["job"]))
        # The job's id is not known yet, and a directive's ~ or $ is a mistake that no shell expands.
        folders.add(posixpath.dirname(re.split(r"%(?!u)|\$|^~", path)[0]))
    paths = ('"$(id -un)"'.join(map(quote, folder.split("%u"))) for folder in sorted(folders) if folder)
    return "".join(f"mkdir -p -- {path} 2>/dev/null; " for path in paths)
