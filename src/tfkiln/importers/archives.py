"""Models as hubs serve them. An archive is unpacked once into the cache, where its weights can be mapped."""

import errno
import gzip
import hashlib
import lzma
import shutil
import tarfile
import zipfile
import zlib
from collections.abc import Iterator
from pathlib import Path, PurePosixPath, PureWindowsPath
from typing import IO

from tfkiln.cache_folders import CacheFolder
from tfkiln.errors import Error
from tfkiln.formats.protos import read_bytes

MOST_FILES = 100_000
LARGEST_UNPACKED_BYTES = 1 << 37
DEEPEST_FOLDER = 64

_CACHE = CacheFolder("archives-1", capacity=8 << 30)
_SIZES = "sizes"


def unpacked(archive: Path) -> Path:
    """A folder with the archive's plain files. Links and devices are left out."""
    status = archive.stat()
    identity = repr((str(archive.resolve()), status.st_size, status.st_mtime_ns, status.st_ctime_ns))

    def write(entry: Path) -> None:
        _unpack(archive, entry / "files")
        (entry / _SIZES).write_bytes(_listing(entry / "files"))

    def is_intact(entry: Path) -> bool:
        return (entry / _SIZES).read_bytes() == _listing(entry / "files")

    return _CACHE.fetch(hashlib.sha256(identity.encode()).hexdigest()[:32], write, is_intact) / "files"


def _listing(folder: Path) -> bytes:
    """Enough to tell that something has been removed from an entry, or changed in it."""
    statuses = {str(path.relative_to(folder)): path.stat() for path in folder.rglob("*") if path.is_file()}
    return repr(sorted((name, status.st_size, status.st_mtime_ns) for name, status in statuses.items())).encode()


def _unpack(archive: Path, folder: Path) -> None:
    read_bytes(archive, 256)
    folder.mkdir(parents=True)
    room = LARGEST_UNPACKED_BYTES
    damage = (
        tarfile.TarError,
        zipfile.BadZipFile,
        gzip.BadGzipFile,
        zlib.error,
        lzma.LZMAError,
        EOFError,
        ValueError,
        RuntimeError,
    )
    try:
        for count, (name, size, source) in enumerate(_members(archive), 1):
            room -= size
            if room < 0 or count > MOST_FILES:
                raise Error(
                    f"{archive} unpacks to more than the limits of {LARGEST_UNPACKED_BYTES >> 30} GiB and "
                    f"{MOST_FILES} files. Unpack it yourself, and load the folder."
                )
            if size > shutil.disk_usage(folder).free:
                raise OSError(errno.ENOSPC, f"{archive} unpacks to more than the free space")
            parts = PurePosixPath(name.replace("\\", "/")).parts
            if PureWindowsPath(name).anchor or ".." in parts:
                raise Error(f"{archive} holds {name!r}, which would land outside its folder. Do not trust this file.")
            if len(parts) > DEEPEST_FOLDER:
                raise Error(
                    f"{archive} has folders more than {DEEPEST_FOLDER} deep. Unpack the model from it yourself."
                )
            target = folder.joinpath(*parts)
            target.parent.mkdir(parents=True, exist_ok=True)
            with source, target.open("wb") as file:
                shutil.copyfileobj(source, file)
    except damage as error:
        raise Error(f"{archive} is damaged or cut short, and does not unpack. Download it again.") from error


def _members(archive: Path) -> Iterator[tuple[str, int, IO[bytes]]]:
    if archive.suffix.lower() == ".zip":
        with zipfile.ZipFile(archive) as zipped:
            for info in zipped.infolist():
                if not info.filename.endswith(("/", "\\")):
                    yield info.filename, info.file_size, zipped.open(info)
    else:
        with tarfile.open(archive) as tar:
            for member in tar:
                if member.isfile() and (source := tar.extractfile(member)):
                    yield member.name, member.size, source
            # The checksum of a compressed stream is compared only at its end, which lies after the last member.
            tar.fileobj.read(1 << 20)
