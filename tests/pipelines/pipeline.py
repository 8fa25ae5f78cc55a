"""What a generated pipeline consists of."""

from dataclasses import dataclass

# The product's limits on copying inputs, lowered so that small files lie on both sides of them.
LIMITS = {"LINK_FROM": 2000, "COPIES_UP_TO": 5000, "FILES_FROM": 8, "MANY_FILES": 15}
# Likewise for what is cached, and what is cut into pieces.
CACHE_LIMITS = {"CACHED_FROM": 2600, "IN_PIECES": 2800}
RETRIED, SLICED, FAILED = 7, 85, 3
# Times before this one were set on purpose, and must be kept.
LONG_AGO = 1_200_000_000
# Globs, each with a regular expression for the paths within a folder that it takes, or leaves out. All keep "1".
GLOBS = {"*": ".*", "[1-4]": "[1-4]", "**/[1i]*": "1|deep/index"}
EXCLUDED = {"[5-7]": "[5-7]", "index": "deep/index", "deep/": "deep/.*", "/empty": "empty", "**/9": "9"}


@dataclass(frozen=True)
class File:
    #: None for a folder.
    content: bytes | None
    mode: int = 0o644
    #: None for a recent one.
    time: int | None = None

    def __str__(self):
        return (
            "an empty folder" if self.content is None else f"{self.content[:30]} (mode {self.mode:o}, time {self.time})"
        )


@dataclass(frozen=True)
class Input:
    path: str
    #: One of the user's files or folders, or what `parent` makes: a key of `commands.PRODUCTS`.
    source: str
    parent: str | None = None
    mode: str | None = None
    #: A key of `commands.ACTIONS`.
    action: str = "read"
    #: If it is a folder, the file in it that the action is on.
    member: str | None = None
    #: For one of the user's folders: a key of `GLOBS` by which its files are named, and keys of `EXCLUDED`.
    glob: str | None = None
    exclude: tuple[str, ...] = ()
    #: It is taken as a `remote` input, with the mode "copy".
    remote: bool = False
    #: It is named by `jobs`, with this `min_success_ratio`. With 0, the job runs without it if `parent` fails.
    gathered: int | None = None


@dataclass(frozen=True)
class Job:
    name: str
    inputs: tuple[Input, ...] = ()
    after: tuple[str, ...] = ()
    #: Keys of `commands.PRODUCTS`: those that it lists in `outputs`, and those of them that are delivered.
    outputs: tuple[str, ...] = ("text",)
    downloads: tuple[str, ...] = ()
    publishes: tuple[str, ...] = ()
    save_as: str | None = None
    #: It works on its node's own disk.
    scratch: bool = False
    #: "completes", "fails", "writes nothing", "is retried" or "is sliced".
    behaviour: str = "completes"
    #: It works in the user's folder, and not in one of its own.
    shares: bool = False
    #: What ends the names of its files. Jobs that share the folder and have the same, write the same paths.
    suffix: str = ""
    #: How many files its output folder has, and a word that goes into all that it writes.
    parts: int = 2
    salt: str = "a"
    #: It sets, and looks at, modes, times and empty folders. A fault in those would hide all others.
    exact: bool = True
    #: Keys of `commands.PRODUCTS` that are not in `outputs`.
    temporary: tuple[str, ...] = ()

    @property
    def required_parents(self):
        return {*self.after, *(each.parent for each in self.inputs if each.parent and each.gathered != 0)}

    @property
    def parents(self):
        return {*self.after, *(each.parent for each in self.inputs if each.parent)}


@dataclass(frozen=True)
class Run:
    #: Each after its parents.
    jobs: tuple[Job, ...]
    #: The user's files, by path.
    sources: dict[str, File]
    #: The DAG, or the hook's stage name.
    owner: str = "first"
    cleanup: bool = False
    #: Before it, the site deletes these of the last run: a job's name, and a key of `commands.PRODUCTS`.
    purged: tuple[tuple[str, str], ...] = ()
    #: Before it, the site does this to the input cache: "nothing", "purges half", "cuts half short" or "removes it".
    to_the_cache: str = "nothing"
    #: A later stage takes all its outputs.
    is_taken_from: bool = False
    #: Before it, somebody deletes all that has been published.
    unpublished: bool = False

    def job(self, name):
        return next(job for job in self.jobs if job.name == name)

    def ancestors(self, job):
        return {name for parent in job.parents for name in (parent, *self.ancestors(self.job(parent)))}

    def can_overlap(self, one, other):
        return one != other and one.name not in self.ancestors(other) and other.name not in self.ancestors(one)


@dataclass(frozen=True)
class Pipeline:
    runs: tuple[Run, ...]
    packed: bool
    #: Through the operator, with `reuse_completed="any_run"`. Otherwise through the hook.
    reuses: bool
    #: What the user has in the shared working folder and in the download target beforehand.
    in_folder: dict[str, File]
    in_target: dict[str, File]
    #: "task", "deferred task", or the hook's method that waits. The first two go with `reuses`.
    way: str
    #: It counts as too large to list, so that its jobs and results are kept in the stage's folder.
    paged: bool
    cache_days: int = 7
