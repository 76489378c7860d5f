"""Atomic writes and the user's cache folder."""

import os
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from platformdirs import user_cache_path


@contextmanager
def atomic_path(path: Path) -> Iterator[Path]:
    """Yield a temporary file name, with `path`'s suffix, that replaces `path` if the block succeeds.

    A crash or a full disk leaves whatever `path` held before.
    """
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_name(f".partial-{uuid.uuid4().hex[:8]}-{path.name}")
    try:
        yield partial
        with partial.open("rb+") as file:
            os.fsync(file.fileno())
        partial.replace(path)
    except OSError as error:
        raise OSError(error.errno, error.strerror or str(error), str(path)) from error
    finally:
        partial.unlink(missing_ok=True)


def write_atomically(path: Path, content: bytes) -> None:
    with atomic_path(path) as partial:
        partial.write_bytes(content)


def cache_dir() -> Path:
    """Where indexes and simulated data are kept: `$SCATR_CACHE`, or the platform's cache folder."""
    return Path(os.environ.get("SCATR_CACHE") or user_cache_path("scatr"))
