"""Atomic file replacement: a crash leaves either the old contents or the new."""

import errno
import os
import re
import stat
import time
from collections.abc import Callable
from contextlib import suppress
from typing import BinaryIO, TypeAlias
from zlib import crc32

FilePath: TypeAlias = str | os.PathLike[str]

_TEMPORARY_SUFFIX = ".partial"
_STALE_AGE_SECONDS = 3600
_MAX_STEM_BYTES = 100  # with its suffixes, within every file system's name length limit
_UNSUPPORTED_ERRNOS = errno.EINVAL, errno.ENOSYS, errno.ENOTSUP


def replace_file(path: FilePath, write: Callable[[BinaryIO], None]) -> None:
    """Call `write` on a temporary file in the same directory, fsync it and rename it to `path`."""
    destination = os.path.realpath(path)  # preserves a symbolic link at `path`
    if os.path.exists(destination) and not os.path.isfile(destination):
        raise OSError(f"{os.fspath(path)} is a directory, device or pipe, not a regular file")
    stem = _get_temporary_stem(destination)
    temporary_path = f"{stem}.{os.urandom(4).hex()}{_TEMPORARY_SUFFIX}"
    _remove_stale_files(stem)
    try:
        with _create_with_same_mode(temporary_path, destination) as file:
            write(file)
            file.flush()
            try:
                os.fsync(file.fileno())
            except OSError as error:
                if error.errno not in _UNSUPPORTED_ERRNOS:
                    raise
        os.replace(temporary_path, destination)
    except OSError as error:
        raise OSError(error.errno, error.strerror, os.fspath(path)) from None
    finally:
        with suppress(OSError):
            os.remove(temporary_path)
    # The rename is durable only after an fsync of the directory, which some file systems reject.
    with suppress(OSError):
        descriptor = os.open(os.path.dirname(destination), os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)


def _get_temporary_stem(destination: str) -> str:
    """Return `destination`, shortened if its name leaves no room for suffixes."""
    directory, name = os.path.split(destination)
    if len(encoded := os.fsencode(name)) <= _MAX_STEM_BYTES:
        return destination
    return os.path.join(directory, f"{name[:16]}-{crc32(encoded):08x}")


def _create_with_same_mode(path: str, reference_path: str) -> BinaryIO:
    """Create `path` with the permissions of `reference_path`, if the file system supports them."""
    try:
        mode = stat.S_IMODE(os.stat(reference_path).st_mode)
    except FileNotFoundError:
        return open(path, "xb")
    file = open(path, "xb", opener=lambda name, flags: os.open(name, flags, mode))  # noqa: SIM115
    with suppress(OSError):
        os.chmod(path, mode)  # restores the bits that the umask cleared
    return file


def _remove_stale_files(stem: str) -> None:
    """Delete the temporary files of killed saves. A recent one may belong to a running save."""
    directory, name = os.path.split(stem)
    pattern = re.compile(re.escape(name) + r"\.[0-9a-f]{8}" + re.escape(_TEMPORARY_SUFFIX))
    try:
        names = os.listdir(directory)
    except OSError:
        return
    for candidate in (os.path.join(directory, name) for name in names if pattern.fullmatch(name)):
        with suppress(OSError):
            if time.time() - os.stat(candidate).st_mtime > _STALE_AGE_SECONDS:
                os.remove(candidate)
