"""A run's folder. One config and one process own it, so a run is never overwritten."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from filelock import FileLock, Timeout

from scatr.config import Config, config_text, config_values, load_config
from scatr.errors import ScatrError, some_of
from scatr.files import write_atomically

CONFIG_FILE = "config.toml"
RESUME_FILE = "resume.safetensors"
METRICS_FILE = "metrics.json"
TRACKS_FILE = "val_tracks.json"
LOCK_FILE = ".lock"
# These change nothing in what is learned.
FREE_KEYS = ("data.workers", "train.checkpoint_seconds")


def check_folder(folder: Path, config: Config) -> None:
    """Raise unless `folder` is absent, empty, or holds a run of this config."""
    if (folder / CONFIG_FILE).is_file():
        stored, wanted = config_values(load_config(folder / CONFIG_FILE)), config_values(config)
        changes = [
            f"{key} ({stored[key]!r} there, {wanted[key]!r} now)"
            for key in wanted
            if stored[key] != wanted[key] and key not in FREE_KEYS
        ]
        if changes:
            raise ScatrError(
                f"{folder} holds a run of another config: {some_of(changes, 12)}. Choose a new --out."
            )
    elif folder.exists() and any(not entry.name.startswith(".") for entry in folder.iterdir()):
        raise ScatrError(f"{folder} is not empty and holds no run. Choose a new --out.")


@contextmanager
def claim_folder(folder: Path, config: Config) -> Iterator[None]:
    folder.mkdir(parents=True, exist_ok=True)
    try:
        lock = FileLock(folder / LOCK_FILE).acquire(timeout=0)
    except Timeout as error:
        raise ScatrError(f"another process is training in {folder}") from error
    with lock:
        check_folder(folder, config)
        for leftover in folder.glob(".partial-*"):  # of a process that was killed while writing
            leftover.unlink()
        if not (folder / CONFIG_FILE).exists():
            write_atomically(folder / CONFIG_FILE, config_text(config).encode())
        yield
