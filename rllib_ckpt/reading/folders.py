"""A checkpoint's files, wherever they lie, each read at most once."""

import io
import re
from collections.abc import Collection
from typing import IO, Any

from rllib_ckpt.errors import CheckpointError, UsageError, printable
from rllib_ckpt.reading import formats
from rllib_ckpt.reading.records import Findings
from rllib_ckpt.storage import finding
from rllib_ckpt.storage.location import Location, io_errors, locate

# A file with such a name is meant to be data, so it is an error if it cannot be read.
_DATA_NAME = re.compile(
    r".*\.(pkl|pickle|pt|pth|ckpt|joblib|msgpa?ck|safetensors|np[yz]|tune_metadata)"
    r"|(.*/)?(checkpoint-\d+|rllib_checkpoint\.json|metadata\.json|rllib_ckpt\.json)"
)


def read_file(
    file: Location, findings: Findings | None = None, trusted: bool = False, nested: bool = True
) -> Any:
    """The contents of one file. See `formats.read`."""
    with io_errors(f"read {printable(file)}"), _open(file) as stream:
        return formats.read(stream, str(file), findings, trusted, nested)


def _open(file: Location) -> IO[bytes]:
    if not file.info().is_file:  # reading a pipe or a device would never end
        raise CheckpointError(f"{printable(file)} is missing or is no regular file.")
    return open(file.path, "rb") if file.is_local else io.BytesIO(file.read())


class Folder:
    """The files of one checkpoint, by their names relative to `place`.

    Attributes:
        sizes: The size of every file.
        chosen: The file that the user named, if it was one.
        findings: What the files read so far import and embed.
        nested: Whether to open the byte strings that are pickles themselves.
    """

    def __init__(self, place: Location, trusted: bool = False, chosen: str | None = None) -> None:
        self.trusted, self.chosen, self.findings = trusted, chosen, Findings()
        self.nested = True
        self.is_one_file = not place.is_dir()
        self.location = place
        self.place = place.parent if self.is_one_file else place
        self.sizes = {place.name: place.info().size} if self.is_one_file else place.sizes()
        self._contents: dict[str, Any] = {}

    @classmethod
    def find(cls, path: Any, trusted: bool = False) -> "Folder":
        """The RLlib checkpoint at, around or below `path`, or else that file or folder itself."""
        place = locate(path)
        try:
            finding.checkpoints(place)
        except UsageError:
            if not place.is_dir():
                raise
            return cls(place, trusted)
        return cls(finding.find(place), trusted, None if place.is_dir() else place.name)

    def __getitem__(self, name: str) -> Any:
        if name not in self._contents:
            self._contents[name] = read_file(
                self.place / name, self.findings, self.trusted, self.nested
            )
        return self._contents[name]

    def first(self, *patterns: str, under: str = "") -> str | None:
        """The name of a file in the subfolder `under` that matches the earliest of `patterns`."""
        prefix = re.escape(f"{under}/" if under else "")
        matches = (n for p in patterns for n in self.sizes if re.fullmatch(f"{prefix}({p})", n))
        return next(matches, None)

    def get(self, *patterns: str, under: str = "") -> Any:
        """The contents of `first(...)`, or an empty dict."""
        name = self.first(*patterns, under=under)
        return {} if name is None else self[name]

    def need(self, file: str, under: str = "") -> Any:
        """The contents of `file`, under whichever ending its release gave it."""
        stem = file.removesuffix(".pkl")
        name = self.first(re.escape(stem) + r"\.(pkl|pt|msgpa?ck)", under=under)
        if name is None:
            missing = printable(f"{under}/{stem}.pkl".lstrip("/"))
            raise CheckpointError(
                f"{printable(self.place)} is incomplete: it lacks {missing}. "
                "Copy the whole checkpoint folder."
            )
        return self[name]

    def subfolders(self, under: str) -> list[str]:
        parts = (n.removeprefix(f"{under}/") for n in self.sizes if n.startswith(f"{under}/"))
        return list(dict.fromkeys(part.partition("/")[0] for part in parts if "/" in part))

    def everything(self, but: Collection[str] = ()) -> dict[str, Any]:
        """By name, the contents of each file that holds data. Logs and the like are left out."""
        contents = {}
        for name in self.sizes:
            if name in but:
                continue
            if self.is_one_file or _DATA_NAME.fullmatch(name):
                contents[name] = self[name]
            elif self._looks_like_data(name):
                try:
                    contents[name] = self[name]
                except CheckpointError:  # a file of the user's, such as JSON lines
                    continue
        if not contents:
            raise UsageError(f"{printable(self.place)} holds no checkpoint.")
        return contents

    def _looks_like_data(self, name: str) -> bool:
        with io_errors(f"read {printable(self.place / name)}"), (self.place / name).open() as file:
            return formats.sniff(file.read(64)) is not None
