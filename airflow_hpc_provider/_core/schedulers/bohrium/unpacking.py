"""Unpacks a result archive, which is data from outside and is trusted with nothing. It blocks."""

import shutil
import stat
import zipfile
import zlib
from pathlib import Path
from typing import IO

from airflow_hpc_provider._core.model.observations import Attempt
from airflow_hpc_provider._core.model.units import show_size
from airflow_hpc_provider._core.staging import layout, parcel, records
from airflow_hpc_provider._core.staging.parcel import BadParcel, ReturnedFiles

_DAMAGE = (zipfile.BadZipFile, zlib.error, EOFError, RuntimeError, ValueError)


class Damaged(BadParcel):
    """Perhaps on the way, so another download may be whole."""


def read_verdict(file: IO[bytes]) -> bytes:
    try:
        with _opened(file) as archive, archive.open(parcel.VERDICT) as member:
            return member.read(records.HEAD)
    except KeyError:
        return b""
    except _DAMAGE:
        raise Damaged("is not a whole zip") from None


def unpack(file: IO[bytes], root: Path, attempt: Attempt, limit: int) -> None:
    """An unsafe archive writes nothing."""
    try:
        with _opened(file) as archive:
            members = archive.infolist()
            for member in members:
                name = member.filename
                if name.startswith("/") or ".." in name.split("/") or stat.S_ISLNK(member.external_attr >> 16):
                    raise BadParcel(f"was not unpacked, as {name[:200]!r} in it is a link or leads out of its folder")
            if sum(member.file_size for member in members) > limit:
                raise BadParcel(f"unpacks to more than {show_size(limit)}; see the connection's max_result_size")
            # An earlier attempt's outputs must not pass for this one's.
            shutil.rmtree(root / layout.work_dir(attempt.job.slot), ignore_errors=True)
            files = ((member.filename, archive.open(member)) for member in members if not member.is_dir())
            ReturnedFiles(root).unpack(attempt, files, limit)
    except (FileExistsError, IsADirectoryError, NotADirectoryError):
        raise BadParcel("holds a file and a folder of the same name") from None
    except _DAMAGE:
        raise Damaged("is not a whole zip") from None


def _opened(file: IO[bytes]) -> zipfile.ZipFile:
    # Many packers write UTF-8 names without saying so.
    try:
        return zipfile.ZipFile(file, metadata_encoding="utf-8")
    except UnicodeDecodeError:
        return zipfile.ZipFile(file)
