"""Atomic writes, file permissions and the cache directory."""

import os
import shutil
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from tempfile import TemporaryDirectory

lazy from filelock import FileLock

_TEMPORARY_PREFIX = ".inrole-tmp-"
_PARTIAL_FILE = "partial"
_LOCK_FILE = "lock"
# `filelock.Timeout` is an `OSError`. Some network file systems do not implement locks.
_LOCK_ERRORS = (OSError, NotImplementedError)


def get_cache_directory() -> Path:
    """Return `$INROLE_CACHE`, or else `~/.cache/inrole`."""
    return Path(os.environ.get("INROLE_CACHE") or Path.home() / ".cache" / "inrole")


def require_new_path(path: Path) -> Path:
    """Return `path`, or raise `FileExistsError` if it exists."""
    if path.exists():
        raise FileExistsError(f"{path} exists already. Choose another path, or remove it.")
    return path


@contextmanager
def write_atomically(path: Path, owner_only: bool = True, durable: bool = False) -> Iterator[Path]:
    """Yield a temporary path for a file or a directory, and rename it to `path` if no exception is raised.

    Args:
        path: The destination. Its parent directories are created.
        owner_only: Give no permissions to other users. Otherwise all files follow the umask, also those that a
            library creates as owner-only.
        durable: For a single file, such as a checkpoint. It is fsynced before the rename. If the process is killed,
            the partial file does not have the name of `path`, and the next durable write to that directory removes it.
    """
    path.parent.mkdir(parents=True, exist_ok=True)
    with ExitStack() as stack:
        temporary_directory = TemporaryDirectory(prefix=_TEMPORARY_PREFIX, dir=path.parent, ignore_cleanup_errors=True)
        directory = Path(stack.enter_context(temporary_directory))
        if durable:
            _remove_stale_files(path.parent)
            with suppress(*_LOCK_ERRORS):
                stack.enter_context(FileLock(directory / _LOCK_FILE, timeout=0))
        staging_directory = directory / "staging"
        staging_directory.mkdir()
        default_mode = staging_directory.stat().st_mode & 0o777  # reading the umask itself is not thread-safe
        temporary_path = directory / _PARTIAL_FILE if durable else staging_directory / path.name
        yield temporary_path
        if durable:
            with temporary_path.open("rb+") as file:
                os.fsync(file.fileno())
        set_permissions(temporary_path, default_mode & 0o700 if owner_only else default_mode)
        temporary_path.replace(path)


def _remove_stale_files(directory: Path) -> None:
    """Remove the partial files of killed processes from `directory`. A running writer holds its file's lock."""
    for partial_file in list(directory.glob(f"{_TEMPORARY_PREFIX}*/{_PARTIAL_FILE}")):
        try:
            with FileLock(partial_file.with_name(_LOCK_FILE), timeout=0):
                pass
        except _LOCK_ERRORS:
            continue
        shutil.rmtree(partial_file.parent, ignore_errors=True)


def set_permissions(path: Path, directory_mode: int = 0o700) -> None:
    """Set the mode of `path` and of everything under it. Files get `directory_mode` without the execute bits."""
    for entry in [path, *path.rglob("*")] if path.is_dir() else [path]:
        if entry.is_symlink():
            continue
        # FAT and some network file systems have no modes, and a logger may remove a file meanwhile.
        with suppress(PermissionError, FileNotFoundError):
            entry.chmod(directory_mode if entry.is_dir() else directory_mode & 0o666)
