"""Cuts inputs into pieces that are named for their content, so that a change gives few new ones.

A name begins with the piece's size, by which a whole one is told from one that was cut off.
"""

import functools
import itertools
import zlib
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

from airflow_hpc_provider._core.model import fingerprint
from airflow_hpc_provider._core.model.fingerprint import piece_size
from airflow_hpc_provider._core.model.manifest import InputFile, InputFolder, digest_of
from airflow_hpc_provider._core.staging import bundles, tar_format
from airflow_hpc_provider._core.staging.bundles import Archive, Entry
from airflow_hpc_provider._core.staging.storage import Storage

# The size of the pieces of a file in an object store. Each takes a request.
_OF_AN_OBJECT = 16 * 1024**2


@dataclass(frozen=True, slots=True)
class Piece:
    name: str
    read: Callable[[Storage], bytes]
    #: Of an archive. Their times are no part of its name, but it begins with their digest.
    members: Sequence[InputFile | InputFolder] = ()
    times: str = ""

    @property
    def size(self) -> int:
        return piece_size(self.name)


def pieces_of(entry: Entry) -> list[Piece]:
    """Empty for an entry that is not to be cached."""
    content = entry.content
    if isinstance(content, bytes) or entry.size < fingerprint.CACHED_FROM:
        return []
    if isinstance(content, InputFile):
        return list(_of_file(content)) if bundles.can_be_cached(content) else []
    if not all(bundles.can_be_cached(each) for each in content.members if isinstance(each, InputFile)):
        return []
    return [_of_members(content, some) for some in _groups(content)]


def times_of(pieces: Sequence[Piece]) -> bytes:
    """For ``inputs.sh``: fields that end in NUL, each a time after ``@`` or a path that is to have it."""
    members = sorted((each.mtime_ns, each.path) for piece in pieces for each in piece.members if each.mtime_ns)
    return "".join(
        f"@{tar_format.seconds(time)}\0" + "".join(f"./{path}\0" for _, path in some)
        for time, some in itertools.groupby(members, lambda member: member[0])
    ).encode(errors="surrogateescape")


def _of_file(file: InputFile) -> Iterator[Piece]:
    if file.size < fingerprint.IN_PIECES:
        yield Piece(bundles.blob_name(file), lambda storage: b"".join(storage.read(file)))
        return
    names: Sequence[str] = file.fingerprint.pieces if file.fingerprint else ()
    names = names or [
        f"{min(_OF_AN_OBJECT, file.size - at)}-{digest_of(bundles.blob_name(file), at)}"
        for at in range(0, file.size, _OF_AN_OBJECT)
    ]
    for name, offset in zip(names, itertools.accumulate(map(piece_size, names), initial=0), strict=False):
        yield Piece(name, functools.partial(Storage.read_piece, file=file, offset=offset, name=name))


def _groups(archive: Archive) -> Iterator[slice]:
    """A member's own path decides whether it is the last of its group, so a new file changes no other group."""
    first = held = 0
    for at, (each, size) in enumerate(zip(archive.members, archive.sizes, strict=True), 1):
        held += size
        is_last = zlib.crc32(each.path.encode(errors="surrogateescape")) % (fingerprint.IN_PIECES // 2) < size
        if is_last or held >= fingerprint.IN_PIECES or at == len(archive.members):
            yield slice(first, at)
            first, held = at, 0


def _of_members(archive: Archive, group: slice) -> Piece:
    members = archive.members[group]
    content = [(each.path, each.mode, isinstance(each, InputFile) and bundles.blob_name(each)) for each in members]
    times = digest_of([each.mtime_ns for each in members])
    name = f"{sum(archive.sizes[group])}-{digest_of(content)}.tar"
    return Piece(name, lambda storage: b"".join(archive.read_some(storage, members, times)), members, times)
