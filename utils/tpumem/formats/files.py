"""The files in a source, through folders and archives. Nothing is written near it."""

import io
import os
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from pathlib import Path
from typing import IO, Any, NamedTuple

from tpumem.formats import limits
from tpumem.formats.kinds import HEAD_BYTES, Kind, decode, sniff
from tpumem.model import FormatError, MiB, size


class FileError(FormatError):
    """A FormatError that already names its file."""


class LimitError(FileError):
    """Stops the whole search, where another bad file is only passed over."""


@contextmanager
def naming(name: str) -> Iterator[None]:
    """Put `name` before the cause of whatever goes wrong in reading it."""
    try:
        yield
    except FileError:
        raise
    except FormatError as error:
        raise FileError(f"{name}: {error}") from error.__cause__
    except OSError as error:
        raise FileError(f"{name}: cannot be read ({error.strerror or error})") from None


def read_up_to(stream: IO[bytes], limit: int) -> bytes:
    data = io.BytesIO()
    while chunk := stream.read(4 * MiB):
        if data.write(chunk) and data.tell() > limit:
            raise FormatError(f"larger than {size(limit)}, the limit for its kind")
    return data.getvalue()


class File(NamedTuple):
    name: str  # a path that goes on through archives, with / between its parts
    open: Callable[[], Any]
    kind: Kind = Kind.OTHER
    length: int = 0  # 0 where only unpacking would tell
    modified: float = 0

    @classmethod
    def in_memory(cls, name: str, data: bytes) -> "File":
        return cls(name, partial(io.BytesIO, data), length=len(data))

    @classmethod
    def on_disk(cls, path: Path) -> "File":
        facts = path.stat()
        return cls(
            path.as_posix(), partial(path.open, "rb"), Kind.OTHER, facts.st_size, facts.st_mtime
        )

    @property
    def folder(self) -> str:
        return self.name.rpartition("/")[0]

    @property
    def basename(self) -> str:
        return self.name.rpartition("/")[2].removesuffix(".gz")

    def read(self, limit: int) -> bytes:
        with naming(self.name):
            if self.length > limit:
                raise FormatError(f"larger than {size(limit)}, the limit for its kind")
            with self.open() as stream:
                return read_up_to(stream, limit)

    def text(self, limit: int = limits.TEXT_BYTES) -> str:
        return decode(self.read(limit))


class Search(ExitStack):
    """Gathers `files`, which can be read until it is closed, and `problems` with the others."""

    def __init__(self, name: str) -> None:
        super().__init__()
        self.name = name
        self.files: list[File] = []
        self.problems: list[FileError] = []
        self._count = self._unpacked = 0

    @contextmanager
    def trying(self, name: str) -> Iterator[None]:
        """One bad file does not hide the good ones beside it."""
        try:
            with naming(name):
                yield
        except LimitError:
            raise
        except FileError as error:
            self.problems.append(error)

    def spend(self, files: int, unpacked: int = 0) -> None:
        self._count += files
        self._unpacked += unpacked
        if self._count > limits.FILES:
            raise LimitError(f"{self.name}: holds more than the limit of {limits.FILES:,} files")
        if self._unpacked > limits.UNPACKED_BYTES:
            limit = size(limits.UNPACKED_BYTES)
            raise LimitError(f"{self.name}: unpacks to more than the limit of {limit}")

    def add_folder(self, top: Path) -> None:
        paths: list[Path] = []
        folders, seen = [top], set()
        while folders:
            folder = folders.pop()
            if (real := os.path.realpath(folder)) in seen:  # a link back up
                continue
            seen.add(real)
            with self.trying(folder.as_posix()), os.scandir(folder) as entries:
                for entry in entries:
                    self.spend(1)
                    if entry.is_dir() and not entry.name.startswith("."):
                        folders.append(Path(entry))
                    elif entry.is_file():
                        paths.append(Path(entry))
        for path in sorted(paths):
            with self.trying(path.as_posix()):
                self.add(File.on_disk(path))

    def add(self, file: File, depth: int = 0) -> None:
        with self.trying(file.name):
            with file.open() as stream:
                file = file._replace(kind=sniff(stream.read(HEAD_BYTES)))
            if file.kind not in (Kind.GZIP, Kind.ZIP, Kind.TAR):
                self.files.append(file)
                return
            if depth >= limits.ARCHIVE_DEPTH:
                raise FormatError(f"archives are nested more than {limits.ARCHIVE_DEPTH} deep")
            from tpumem.formats.archives import unpack

            unpack(self, file, depth)
