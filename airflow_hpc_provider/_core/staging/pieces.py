"""Reads many parts of a few files in one round trip."""

import secrets
from collections.abc import Iterator, Mapping
from typing import NamedTuple, Self

from airflow_hpc_provider._core.transports.base import Transport
from airflow_hpc_provider._core.transports.shell import quote

# Pieces that lie closer than this are read as one, which spares two processes.
_GAP = 16 * 1024


class Piece(NamedTuple):
    file: str
    offset: int
    size: int

    @classmethod
    def at(cls, location: str, size: int) -> Self:
        """A file of ours, or ``file#offset``."""
        file, _, offset = location.rpartition("#")
        return cls(file, int(offset), size) if offset.isdecimal() else cls(location, 0, size)


async def read_pieces(transport: Transport, root: str, pieces: Mapping[str, Piece]) -> dict[str, bytes]:
    """By the same keys. One that is not there whole is left out."""
    found = {key: b"" for key, piece in pieces.items() if not piece.size}
    if spans := list(_spans(pieces)):
        marker = secrets.token_hex(16)
        lines = (f"tail -c +{s.offset + 1} {quote(s.file)} | head -c {s.size}; printf {marker}" for s, _ in spans)
        reply = await transport.run("\n".join([f"cd {quote(root)} || exit", *lines]))
        for (span, keys), data in zip(spans, reply.out.split(marker.encode()), strict=False):
            for key in keys:
                start, size = pieces[key].offset - span.offset, pieces[key].size
                if len(data) >= start + size:
                    found[key] = data[start : start + size]
    return found


def _spans(pieces: Mapping[str, Piece]) -> Iterator[tuple[Piece, list[str]]]:
    file, start, end, keys = "", 0, 0, list[str]()
    for piece, key in sorted((piece, key) for key, piece in pieces.items() if piece.size):
        if piece.file != file or piece.offset > end + _GAP:
            if keys:
                yield Piece(file, start, end - start), keys
            file, start, end, keys = piece.file, piece.offset, 0, []
        end = max(end, piece.offset + piece.size)
        keys.append(key)
    if keys:
        yield Piece(file, start, end - start), keys
