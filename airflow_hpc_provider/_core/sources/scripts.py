"""Mends the copy of a script that is submitted. The user's file is never touched."""

import codecs

from airflow_hpc_provider._core.model.units import show_size
from airflow_hpc_provider._core.staging.reading import MAX_SCRIPT
from airflow_hpc_provider._core.staging.text import Unusable, as_text
from airflow_hpc_provider.exceptions import InvalidStage


def mended(data: bytes, name: str) -> bytes:
    """Bytes of an unknown encoding stay as they are, since a shell reads them as they are."""
    if len(data) > MAX_SCRIPT:
        raise InvalidStage(f"{name} is larger than {show_size(MAX_SCRIPT)}. Move its data to inputs.")
    try:
        # No shell reads a NUL, as UTF-16 and UTF-32 have them.
        data = as_text(data).encode() if b"\0" in data else data.removeprefix(codecs.BOM_UTF8)
    except Unusable:
        raise InvalidStage(
            f"{name} is not text. Save it as UTF-8; or, for a program, use inputs and a command."
        ) from None
    data = data.replace(b"\r\n", b"\n") if b"\n" in data else data.replace(b"\r", b"\n")
    if not data.strip():
        raise InvalidStage(f"{name} is empty. Check that it is the right file, and that it was saved.")
    if data.lstrip().startswith(b"#!"):
        data = data.lstrip()
    return data if data.endswith(b"\n") else data + b"\n"
