"""What a `download_to` or a `publish_to` should hold, from run to run."""

from tests.pipelines import commands, trees
from tests.pipelines.comparison import is_kept


class Target:
    def __init__(self, folder, users_files, field):
        """`field` of a job lists what it delivers here."""
        self._folder, self._users_files, self._field = folder, users_files, field
        self._files, self._owners = {}, {}

    def delete_deliveries(self):
        for path in [path for path, file in self._files.items() if file.content is not None]:
            (self._folder / path).unlink()
            del self._files[path], self._owners[path]
        self._files |= {path: file for path, file in self._present().items() if file.content is None}

    def is_contested(self, run, expected):
        files = (each for job in run.jobs for each in self._due(job, expected[job.name]).items())
        return any(file.content is not None and self._owners.get(path, run.owner) != run.owner for path, file in files)

    def faults(self, run, expected, outcome, *, is_contested):
        present = self._present()
        for job in run.jobs:
            got, files = outcome.jobs.get(job.name), self._due(job, expected[job.name])
            if is_contested:
                # It may have delivered some that are nobody's.
                self._files |= {p: f for p, f in files.items() if p not in self._owners and present.get(p) == f}
            elif got and got.status == "completed" and not expected[job.name].reason:
                self._deliver(job, run.owner, files)
                yield from self._wrong_locations(job, got, expected[job.name])
        for path, file in self._files.items():
            # An empty folder may have been given a file of the user's.
            if present.get(path) != file and not (file.content is None and trees.within(present, path)):
                yield f"wrong delivery: {path} in {self._folder.name} is {present.get(path)}, not {file}"
        for path, file in self._users_files.items():
            if not is_kept(path, file, present):
                yield f"lost file: the user's {path} in {self._folder.name}"
        for path in sorted(present.keys() - self._files.keys()):
            has_failed = self._field == "downloads" and path.partition("/")[0].endswith(".failed")
            if not has_failed and path.partition(".~")[0] not in self._users_files:
                yield f"stray delivery: {path} in {self._folder.name}"

    def _present(self):
        return {path: f for path, f in trees.read(self._folder).items() if not path.startswith(".airflow-hpc")}

    def _deliver(self, job, owner, files):
        for key in getattr(job, self._field):
            if commands.PRODUCTS[key].member:
                for path in trees.within(self._files, _saved(job, commands.path_of(job, key))):
                    if self._owners.get(path, owner) == owner:
                        del self._files[path]
                        self._owners.pop(path, None)
        self._files |= files
        self._owners |= dict.fromkeys(files, owner)

    def _due(self, job, expected):
        outputs = (expected.outputs.get(key, {}) for key in getattr(job, self._field))
        return {_saved(job, path): file for some in outputs for path, file in some.items()}

    def _wrong_locations(self, job, got, expected):
        for key in job.publishes if self._field == "publishes" else ():
            for path in expected.outputs[key].keys() & got.files:
                if got.files[path]["location"] != str(self._folder / _saved(job, path)):
                    yield f"wrong location: {job.name}'s {path} is said to be at {got.files[path]['location']}"


def _saved(job, path):
    """Each product lies at the top of its job's folder."""
    top, slash, rest = path.partition("/")
    return (job.save_as or "{job}/{path}").format(job=job.name, path=top, name=top) + slash + rest
