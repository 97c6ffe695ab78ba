"""The files in a zip, gzip or tar archive, read in place where the format allows."""

import gzip
import tarfile
import tempfile
import time
import zipfile
import zlib
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from pathlib import Path
from typing import IO, Any

from tpumem.formats import limits
from tpumem.formats.files import File, Search
from tpumem.formats.kinds import HEAD_BYTES, Kind, sniff
from tpumem.formats.saved import INDEX, PROGRAM, read_saved
from tpumem.model import FormatError, MiB, Profile


@contextmanager
def _unpacking() -> Iterator[None]:
    try:
        yield
    except (EOFError, zlib.error, gzip.BadGzipFile, zipfile.BadZipFile, tarfile.TarError) as error:
        raise FormatError(f"a damaged or truncated archive ({error})") from None


@contextmanager
def _gunzipped(file: File) -> Iterator[Any]:
    with _unpacking(), file.open() as packed, gzip.GzipFile(fileobj=packed) as stream:
        yield stream


@contextmanager
def _unzipped(archive: zipfile.ZipFile, member: zipfile.ZipInfo) -> Iterator[IO[bytes]]:
    if member.flag_bits & 1:
        raise FormatError("is protected by a password; unzip it first")
    if member.compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED):
        raise FormatError("is packed by an unusual method; unzip it first")
    with _unpacking():
        try:
            stream = archive.open(member)
        except (NotImplementedError, ValueError) as error:
            raise zipfile.BadZipFile(error) from None
        with stream:
            yield stream


def _open_zip(stream: IO[bytes]) -> zipfile.ZipFile:
    try:
        return zipfile.ZipFile(stream)
    except (zipfile.BadZipFile, NotImplementedError, ValueError):
        raise zipfile.BadZipFile("its table of contents is missing") from None


def _members(archive: zipfile.ZipFile, name: str) -> dict[str, File]:
    return {
        member.filename: File(
            f"{name}/{member.filename}".replace("\\", "/"),
            partial(_unzipped, archive, member),
            length=member.file_size,
            modified=time.mktime((*member.date_time, 0, 0, -1)),
        )
        for member in archive.infolist()
        if not member.filename.endswith("/")
    }


class _Copies:
    """Files on disk under names of our own, so that no archive chooses where we write."""

    def __init__(self, search: Search) -> None:
        self._search, self._count = search, 0
        self._folder = Path(search.enter_context(tempfile.TemporaryDirectory(prefix="tpumem-")))

    def make(self, file: File, stream: IO[bytes], head: bytes = b"") -> File:
        self._count += 1
        path = self._folder / str(self._count)
        with path.open("wb") as copy:
            copy.write(head)
            while chunk := stream.read(4 * MiB):
                self._search.spend(0, 0 if file.length else len(chunk))
                copy.write(chunk)
        return file._replace(open=partial(path.open, "rb"))


def _add_zip(search: Search, file: File, depth: int) -> None:
    if depth:  # a zip is read from its end, which is slow through another archive
        with file.open() as stream:
            file = _Copies(search).make(file, stream)
    with ExitStack() as stack:
        inside = _members(
            stack.enter_context(_open_zip(stack.enter_context(file.open()))), file.name
        )
        search.spend(len(inside), sum(member.length for member in inside.values()))
        if INDEX in inside:
            search.files.append(file._replace(kind=Kind.SAVED))
            return
        search.push(stack.pop_all())
    for member in inside.values():
        search.add(member, depth + 1)


def _add_tar(search: Search, file: File, depth: int) -> None:
    copies = _Copies(search)
    with file.open() as stream, tarfile.open(fileobj=stream, mode="r:") as archive:
        for member in archive:
            search.spend(1, member.size)
            content = archive.extractfile(member) if member.isfile() else None
            if content is None or sniff(head := content.read(HEAD_BYTES)) is Kind.OTHER:
                continue
            name = f"{file.name}/{member.name.removeprefix('./')}"
            entry = File(name, file.open, length=member.size, modified=member.mtime)
            search.add(copies.make(entry, content, head), depth + 1)


def unpack(search: Search, file: File, depth: int) -> None:
    """Add what an archive holds to `search`."""
    with _unpacking():
        if file.kind is Kind.GZIP:
            search.add(file._replace(open=partial(_gunzipped, file), length=0), depth + 1)
        else:
            (_add_zip if file.kind is Kind.ZIP else _add_tar)(search, file, depth)


def read_saved_file(file: File) -> Profile:
    with _unpacking(), file.open() as stream, _open_zip(stream) as archive:
        parts = _members(archive, file.name)
        program = parts[PROGRAM].read(limits.PROGRAM_BYTES) if PROGRAM in parts else None
        return read_saved(parts[INDEX].read(limits.TEXT_BYTES), program)
