"""Folders as `{path: File}`."""

import os
import stat

from tests.pipelines.pipeline import LONG_AGO, File


def write(folder, files):
    folder.mkdir(exist_ok=True)
    for name, file in files.items():
        path = folder / name
        path.parent.mkdir(parents=True, exist_ok=True)
        if file.content is None:
            path.mkdir(exist_ok=True)
        else:
            path.write_bytes(file.content)
            path.chmod(file.mode)
            if file.time:
                os.utime(path, (file.time, file.time))


def read(folder):
    """Files and empty folders. Links are followed, and those that lead nowhere left out."""
    found = {}
    for place, folders, names in os.walk(folder, followlinks=True):
        here = folder / place
        if not folders and not names and here != folder:
            found[str(here.relative_to(folder))] = File(None)
        for path in (here / name for name in names if (here / name).exists()):
            status = path.stat()
            time = int(status.st_mtime) if status.st_mtime < LONG_AGO else None
            found[str(path.relative_to(folder))] = File(path.read_bytes(), stat.S_IMODE(status.st_mode), time)
    return found


def within(files, path):
    return {name: file for name, file in files.items() if name == path or name.startswith(f"{path}/")}
