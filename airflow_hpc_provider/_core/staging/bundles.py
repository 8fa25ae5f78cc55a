"""How inputs lie in a stage folder, so that they reach a job as they were, whichever way they travel.

A bundle is a file of rows, each of three fields that end in NUL: what to do, with which file, and at which path.

    aside               the rest goes into the job's folder of values, not its working folder
    tar                 unpack an archive, which has the small files and all folders
    copy MODE TIME      copy a file
    link MODE TIME      link to a file
    part MODE TIME      a large file of the next tree, by its path within that
    fetch               take files that are on the cluster, by that script
    tree                link to a folder, which the first job unpacks from an archive

One that is only an archive has no such file, since a stage may have one for each job.
"""

import time
from collections import defaultdict
from collections.abc import AsyncIterator, Container, Iterable, Iterator
from dataclasses import dataclass, replace

from airflow_hpc_provider._core.model import fingerprint, globs
from airflow_hpc_provider._core.model.manifest import Bundle, FrozenJob, InputFile, InputFolder, digest_of
from airflow_hpc_provider._core.staging import fetching, layout, tar_format
from airflow_hpc_provider._core.staging.relay import is_relayed
from airflow_hpc_provider._core.staging.storage import Storage, in_thread, is_url

#: From this size on, a file is sent resumably, and once for all tries, even if it cannot be cached.
LARGE = 16 * 1024**2
# In a bundle of few files, those of this size stand alone, so that each is sent once under however many names.
_FEW, _ALONE_FROM = 8, 64 * 1024


class Archive:
    """A tar file that is made as it is read."""

    def __init__(self, members: Iterable[InputFile | InputFolder]) -> None:
        self.members, self._now = list(members), time.time_ns()
        self.sizes = [
            tar_format.length(e.path, e.size) if isinstance(e, InputFile) else tar_format.length(f"{e.path}/", 0)
            for e in self.members
        ]
        self.size = sum(self.sizes) + len(tar_format.END)

    def read(self, storage: Storage) -> Iterator[bytes]:
        yield from self.read_some(storage, self.members, "pax")
        yield tar_format.END

    def read_some(self, storage: Storage, members: Iterable[InputFile | InputFolder], label: str) -> Iterator[bytes]:
        for each in members:
            yield self._header(each, label)
            if isinstance(each, InputFile):
                yield from storage.read(each)
                yield tar_format.padding(each.size)

    def _header(self, member: InputFile | InputFolder, label: str) -> bytes:
        mtime_ns = self._now if member.mtime_ns is None else member.mtime_ns
        if isinstance(member, InputFile):
            return tar_format.header(member.path, member.size, _mode(member), mtime_ns, tar_format.FILE, label)
        # The job must be able to work in it, and we to remove it.
        return tar_format.header(f"{member.path}/", 0, member.mode | 0o700, mtime_ns, tar_format.FOLDER, label)


@dataclass(frozen=True, slots=True)
class Entry:
    """A file, by its path in the stage folder."""

    path: str
    content: bytes | InputFile | Archive
    #: Jobs link to it, or may clone it, so its pieces cannot stand for it.
    is_needed_whole: bool = False

    @property
    def size(self) -> int:
        return len(self.content) if isinstance(self.content, bytes) else self.content.size

    def read(self, storage: Storage) -> Iterator[bytes]:
        if isinstance(self.content, bytes):
            return iter([self.content])
        return self.content.read(storage) if isinstance(self.content, Archive) else storage.read(self.content)

    async def chunks(self, storage: Storage) -> AsyncIterator[bytes]:
        if isinstance(self.content, bytes):
            yield self.content
        else:
            async for chunk in in_thread(self.read(storage)):
                yield chunk


def can_be_cached(file: InputFile) -> bool:
    """Inline text may hold a secret. An object that has no time might change unseen."""
    is_object = is_url(file.source or "") and not is_relayed(file.source)
    return file.fingerprint is not None or (file.mtime_ns is not None and is_object)


def blob_name(file: InputFile) -> str:
    return f"{file.size}-{file.digest if file.fingerprint else digest_of(file.digest, file.mtime_ns)}"


def entries(revision: str, jobs: Iterable[FrozenJob], known: Container[str] = ()) -> Iterator[Entry]:
    """``known`` are the paths of entries that need not be made again."""
    here, sent = layout.revision_dir(revision), set[str]()
    payloads = (job.definition for job in jobs)
    used = {each.key: each for own in payloads for each in (*own.inputs, *own.carried, own.source_dir) if each}
    for key, bundle in used.items():
        if (listing := f"{here}/bundles/{key}") in known or f"{here}/blobs/{key}-0.tar" in known:
            continue
        text = "aside\0\0\0" if bundle.is_aside else ""
        for how, entry, path in _rows(here, bundle):
            text += f"{how}\0../../{entry.path}\0{path}\0"
            if entry.path not in sent:
                sent.add(entry.path)
                yield entry
        if text != f"tar\0../../{here}/blobs/{key}-0.tar\0.\0":
            yield Entry(listing, text.encode(errors="surrogateescape"))


def _rows(here: str, bundle: Bundle) -> Iterator[tuple[str, Entry, str]]:
    if bundle.is_on_cluster:
        yield "fetch", Entry(f"{here}/blobs/{bundle.key}.sh", fetching.script(bundle)), "."
        return
    linked, alone_from = (
        set(bundle.linked),
        min(fingerprint.IN_PIECES, _ALONE_FROM if len(bundle.files) < _FEW else LARGE),
    )
    members: dict[str, list[InputFile | InputFolder]] = defaultdict(list)
    singles: dict[str, list[InputFile]] = defaultdict(list)
    everything: list[InputFile | InputFolder] = [*bundle.folders, *bundle.files]
    for each in everything:
        root = next((folder for folder in globs.above(each.path) if folder in linked), ".") if linked else "."
        inner = each if root == "." else replace(each, path=each.path.removeprefix(f"{root}/"))
        if isinstance(inner, InputFile) and (inner.size >= alone_from or each.path in linked):
            singles[root].append(inner)
        elif each.path in linked:
            members.setdefault(each.path, [])
        else:
            members[root].append(inner)

    def single(how: str, file: InputFile) -> tuple[str, Entry, str]:
        mode = _mode(file) if how == "copy" else _mode(file) & ~0o222
        facts = f"{mode:o} {'-' if file.mtime_ns is None else tar_format.seconds(file.mtime_ns)}"
        # What jobs can reach through a link is never the source of a copy.
        name = blob_name(file) if how == "copy" else f"{file.digest}-{facts.replace(' ', '-')}"
        lasts = file.size >= LARGE or (how == "copy" and can_be_cached(file))
        whole = how != "copy" or (bundle.mode == "copy" and file.size >= LARGE)
        return (
            f"{how} {facts}",
            Entry(layout.large_blob(name) if lasts else f"{here}/blobs/{name}", file, whole),
            file.path,
        )

    # tar sets a folder's time when it leaves it, so what is in a folder must follow that at once.
    for number, root in enumerate(sorted(members.keys() | singles.keys(), key=lambda root: (root != ".", root))):
        ordered = sorted(members[root], key=lambda each: each.path.split("/"))
        archive = Entry(f"{here}/blobs/{bundle.key}-{number}.tar", Archive(ordered))
        if root == ".":
            yield from (single("link" if file.path in linked else "copy", file) for file in singles[root])
            yield from [("tar", archive, root)] if ordered else []
        else:
            yield from (single("part", file) for file in singles[root])
            yield "tree", archive, root


def _mode(file: InputFile) -> int:
    return (0o755 if file.executable else 0o644) if file.mode is None else file.mode
