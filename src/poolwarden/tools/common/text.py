"""Reads UTF-8 text from a file or a stream, up to a size limit."""

import io
from pathlib import Path
from typing import IO

from poolwarden.tools.common.errors import InputError

MEGABYTE = 1_000_000


def read_stream(stream: IO[bytes], name: str, limit: int) -> str:
    data = stream.read(limit + 1)
    if len(data) > limit:
        raise InputError(f"{name} is over the limit of {limit // MEGABYTE} MB")
    if b"\0" in data:
        raise InputError(f"{name} is not UTF-8 text; if it is UTF-16, save it as UTF-8")
    # The settings that matter are ASCII, so undecodable bytes in a comment are replaced.
    return io.TextIOWrapper(io.BytesIO(data), encoding="utf-8-sig", errors="replace").read()


def read_file(path: Path, limit: int = 10 * MEGABYTE) -> str:
    try:
        with path.open("rb") as stream:
            return read_stream(stream, str(path), limit)
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror}") from None


def find_paste_artifact(text: str) -> str | None:
    """Describe a remnant of copying from a web page or a chat, which no format here accepts."""
    if "\N{NO-BREAK SPACE}" in text:
        return "it has a no-break space (U+00A0); use a plain space"
    return "it has a Markdown code fence" if "```" in text else None
