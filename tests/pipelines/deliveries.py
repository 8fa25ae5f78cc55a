"""What the download target should hold, from run to run."""

from tests.pipelines import commands, trees
from tests.pipelines.comparison import is_kept


class Target:
    def __init__(self, folder, users_files):
        self._folder, self._users_files = folder, users_files
        self._files, self._owners = {}, {}

    def is_contested(self, run, expected):
        paths = (path for job in run.jobs for path in _downloads(job, expected[job.name]))
        return any(self._owners.get(path, run.owner) != run.owner for path in paths)

    def faults(self, run, expected, outcome):
        present = {path: f for path, f in trees.read(self._folder).items() if not path.startswith(".airflow-hpc")}
        for job in run.jobs:
            got, files = outcome.jobs.get(job.name), _downloads(job, expected[job.name])
            if self.is_contested(run, expected):
                # It may have delivered some that are nobody's.
                self._files |= {p: f for p, f in files.items() if p not in self._owners and present.get(p) == f}
            elif got and got.status == "completed" and not expected[job.name].reason:
                self._deliver(job, run.owner, files)
        for path, file in self._files.items():
            # An empty folder may have been given a file of the user's.
            if present.get(path) != file and not (file.content is None and trees.within(present, path)):
                yield f"wrong download: {path} is {present.get(path)}, not {file}"
        for path, file in self._users_files.items():
            if not is_kept(path, file, present):
                yield f"lost file: the user's {path} in download_to"
        for path in sorted(present.keys() - self._files.keys()):
            if not path.partition("/")[0].endswith(".failed") and path.partition(".~")[0] not in self._users_files:
                yield f"stray download: {path}"

    def _deliver(self, job, owner, files):
        for key in job.downloads:
            if commands.PRODUCTS[key].member:
                for path in trees.within(self._files, f"{job.name}/{commands.path_of(job, key)}"):
                    if self._owners[path] == owner:
                        del self._files[path], self._owners[path]
        self._files |= files
        self._owners |= dict.fromkeys(files, owner)


def _downloads(job, expected):
    return {f"{job.name}/{path}": f for key in job.downloads for path, f in expected.outputs.get(key, {}).items()}
