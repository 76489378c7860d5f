"""A folder of scans as one scene, or a folder of such folders as a scene each."""

import logging
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np

from scatr.data.box_table import BoxTable, in_one_spelling, read_box_table
from scatr.data.dataset import Dataset, read_splits
from scatr.data.scans.absent import absent_scans
from scatr.data.scans.folder import Listing, read_sweeps, scan_files
from scatr.data.scans.labels import find_scans, make_labels, name_key
from scatr.data.scans.settings import FolderSettings, read_settings
from scatr.data.scene import Scene, Sweeps
from scatr.errors import ScatrError, some_of, suggestion

log = logging.getLogger(__name__)

LABELS_FILE = "labels.csv"
SETTINGS_FILE = "sensor.toml"


class Scans(Dataset):
    """A frame's token is its file's name, after the scene's and a slash where there are scene folders."""

    def __init__(self, root: Path) -> None:
        self.root = root
        self._top, self._settings, self._recordings = self._survey()
        self._scenes: dict[str, Scene] = {}
        self.scene_names = tuple(self._recordings)
        tables = self._read_tables()
        self._tables = dict(zip(tables, in_one_spelling(tables.values()), strict=True))
        self._labelled = sorted({name for table in self._tables.values() for name in table.classes if name})
        self.conventions = self._settings.conventions(self._labelled, root / SETTINGS_FILE)

    def classes_to_track(self, detected: Sequence[str]) -> Collection[str]:
        """The labels, if there are any, need not have every class that a detector finds."""
        untracked = {name.casefold() for name in self._settings.untracked_among(detected)}
        return [name for name in detected if self.conventions.own_name(name).casefold() not in untracked]

    def named_splits(self) -> Mapping[str, Sequence[str]]:
        return read_splits(path) if (path := self._top.find("splits.json")) else {}

    def tokens_of(self, names: Sequence[str]) -> Sequence[str]:
        """A recording that has no scan files takes these as the names of its scans."""
        given, owners = np.array(names, object), self._owners(names)
        tokens = np.full(len(names), "", object)
        for name in set(owners.tolist()) - {""}:
            own = given[owners == name].tolist()
            files = self._files(name, own)
            tokens[owners == name] = np.array([*self._tokens(name), ""], object)[find_scans(own, name, files)]
        if unknown := given[tokens == ""].tolist():
            example = "".join(self._tokens(self.scene_names[0])[:1])
            raise ScatrError(
                f"{self.root} has no scan {some_of(unknown)}. Its scans are named like {example!r}"
            )
        return tokens.tolist()

    def frame_of(self, path: Path) -> str:
        for folder, _ in (*self._recordings.values(), (self._top, ())):
            if (labels := folder.find(LABELS_FILE)) and labels.samefile(path):
                return read_settings(folder.find(SETTINGS_FILE), self._settings).label_frame
        return ""

    def scenes_with(self, tokens: Iterable[str]) -> list[Scene]:
        given = set(tokens)
        return [self.scene(name) for name in self.scene_names if not given.isdisjoint(self._tokens(name))]

    def scene(self, name: str) -> Scene:
        if name not in self._recordings:
            raise ScatrError(f"{self.root} has no scene named {name!r}.{suggestion(name, self.scene_names)}")
        if name not in self._scenes:
            self._scenes[name] = self._read_scene(name)
        return self._scenes[name]

    def _survey(self) -> tuple[Listing, FolderSettings, dict[str, tuple[Listing, list[str]]]]:
        """The root's files, its settings, and each scene's folder and scans."""
        top = Listing.of(self.root)
        settings = read_settings(top.find(SETTINGS_FILE), FolderSettings())
        return top, settings, {folder.path.name: (folder, files) for folder, files in find_recordings(top)}

    def _read_sweeps(self, name: str) -> tuple[Sweeps, FolderSettings]:
        folder = self._recordings[name][0]
        settings = read_settings(folder.find(SETTINGS_FILE), self._settings)
        return read_sweeps(folder, self._files(name), settings), settings

    def _read_scene(self, name: str) -> Scene:
        folder, files, table = self._recordings[name][0], self._files(name), self._tables.get(name)
        sweeps, settings = self._read_sweeps(name)
        scans = find_scans(() if table is None else table.scans, name, files)
        if table is not None:
            table.require(scans >= 0, "{scan} is not the name of one scan in the folder")
        frames = np.arange(scans.min() % settings.every if len(scans) else 0, len(files), settings.every)
        conventions = settings.conventions(self._labelled, folder.path / SETTINGS_FILE)
        if replace(conventions, field_of_view=self.conventions.field_of_view) != self.conventions:
            raise ScatrError(
                f"{folder.path / SETTINGS_FILE}: set classes and ranges for all scenes, in {self.root}"
            )
        scene = replace(Scene.from_sweeps(name, sweeps, conventions), tokens=self._tokens(name)).part(frames)
        if table is None or not len(scans):
            return scene
        is_labelled = np.isin(frames, scans)
        if (used := int(is_labelled.sum())) < max(len(frames), len(np.unique(scans))):
            log.info("%s: %d of the %d scans of %s count as labelled", table.path, used, len(files), name)
        labels = make_labels(table, scans, frames, sweeps, conventions, settings)
        return replace(scene, labels=labels, is_labelled=is_labelled)

    def _files(self, name: str, named: Sequence[str] = ()) -> list[str]:
        """A recording's scans. Where it has none, they are those that its labels and `named` speak of."""
        folder, files = self._recordings[name]
        if not files:
            labelled = dict.fromkeys(self._tables[name].scans if name in self._tables else ())
            files += absent_scans(
                folder, [scan.replace("\\", "/").rpartition("/")[2] for scan in (*named, *labelled)]
            )
        return files

    def _tokens(self, name: str) -> list[str]:
        folder, files = self._recordings[name]
        return [("" if folder is self._top else f"{name}/") + Path(file).name for file in files]

    def _owners(self, scans: Iterable[str]) -> np.ndarray:
        """str [N]: the scene whose folder each scan's name starts with, or the only scene, or ""."""
        names = {name_key(name): name for name in self.scene_names}
        alone = self.scene_names[0] if len(names) == 1 else ""
        return np.array([names.get(name_key(scan).split("/")[0], alone) for scan in scans], str)

    def _read_tables(self) -> dict[str, BoxTable]:
        """A scene's own labels, or else its rows of those that lie above the scene folders."""
        paths = {name: folder.find(LABELS_FILE) for name, (folder, _) in self._recordings.items()}
        tables = {name: read_box_table(path) for name, path in paths.items() if path}
        if (path := self._top.find(LABELS_FILE)) and path not in paths.values():
            shared = read_box_table(path)
            owners = self._owners(shared.scans)
            shared.require(owners != "", "{scan} must start with its scene's folder and a slash")
            shared.require(~np.isin(owners, list(tables)), "the folder of {scan} has labels of its own")
            tables |= {name: shared[owners == name] for name in paths if name in owners}
        return tables


def find_recordings(top: Listing) -> list[tuple[Listing, list[str]]]:
    """The folders that are scenes, with their scans. A few maps may lie beside the scene folders.

    Linking and scoring boxes needs only poses and times, so a recording may have no scan at all.
    """
    if top.has_poses_or_times and (files := scan_files(top)):
        return [(top, files)]
    children = top.children()
    if len(top.scans) < 2 or any(child.has_poses_or_times for child in children):
        scenes = [(child, files) for child in children if (files := scan_files(child))]
        if scenes := scenes or [(child, []) for child in children if child.has_poses_or_times]:
            return scenes
    if top.scans:
        return [(top, scan_files(top))]
    return [(top, [])] if top.has_poses_or_times or top.find(SETTINGS_FILE) else []
