"""The contents of a checkpoint's files, each parsed at most once."""

import posixpath
import re
from typing import Any

from rllib_ckpt.errors import CheckpointError, UsageError
from rllib_ckpt.reading.files import formats
from rllib_ckpt.reading.files.records import Findings
from rllib_ckpt.storage.location import RequestError
from rllib_ckpt.storage.manifest import LFS_POINTER, DamageError
from rllib_ckpt.storage.reader import Source

# A file with such a name is meant to be data, so it is an error if it cannot be read.
_DATA_NAME = re.compile(
    r".*\.(pkl|pickle|pt|pth|ckpt|joblib|msgpa?ck|safetensors|np[yz]|tune_metadata)"
    r"|(.*/)?(checkpoint-\d+|rllib_checkpoint\.json|metadata\.json|rllib_ckpt\.json)"
)
# And with such a name, if Git LFS has not fetched it.
_ARCHIVES = (".zip", ".bin", ".gz", ".tar")


class Folder:
    """The contents of the files of a `Source`, by name.

    Attributes:
        findings: What the files read so far import and embed.
        nested: Whether to open the byte strings that are pickles themselves.
        unreadable: By name, why `everything` has left out a file of a source that is not strict.
    """

    def __init__(self, source: Source, trusted: bool = False) -> None:
        self.source, self.names, self.trusted = source, source.names, trusted
        self.findings, self.nested = Findings(), True
        self.unreadable: dict[str, CheckpointError] = {}
        self._contents: dict[str, Any] = {}

    def __str__(self) -> str:
        return str(self.source)

    def __getitem__(self, name: str) -> Any:
        if name not in self._contents:
            with self.source.open(name) as file:
                self._contents[name] = formats.read(
                    file, str(self.source.home / name), self.findings, self.trusted, self.nested
                )
        return self._contents[name]

    def first(self, *patterns: str, under: str = "") -> str | None:
        """Returns the name of a file in `under` that matches the earliest of `patterns`."""
        prefix = re.escape(f"{under}/" if under else "")
        matches = (n for p in patterns for n in self.names if re.fullmatch(f"{prefix}({p})", n))
        return next(matches, None)

    def get(self, *patterns: str, under: str = "") -> Any:
        """Returns the contents of `first(...)`, or an empty dict."""
        name = self.first(*patterns, under=under)
        return {} if name is None else self[name]

    def need(self, file: str, under: str = "") -> Any:
        """Returns the contents of `file`, under whichever ending its release gave it."""
        return self[self.require(file, under)]

    def require(self, file: str, under: str = "") -> str:
        """Returns the name of the file that `need` reads."""
        stem = file.removesuffix(".pkl")
        name = self.first(re.escape(stem) + r"\.(pkl|pt|msgpa?ck)", under=under)
        if name is None:
            raise DamageError.missing(self, posixpath.join(under, f"{stem}.pkl"))
        return name

    def subfolders(self, under: str) -> list[str]:
        parts = (n.removeprefix(f"{under}/") for n in self.names if n.startswith(f"{under}/"))
        return list(dict.fromkeys(part.partition("/")[0] for part in parts if "/" in part))

    def everything(self) -> dict[str, Any]:
        """Returns the contents of each file that holds data, by name, without logs and such."""
        contents = {}
        for name in self.source.sizes:
            is_data = self.source.is_one_file or _DATA_NAME.fullmatch(name)
            try:
                if is_data or formats.sniff(self.source.head(name)):
                    contents[name] = self[name]
            except RequestError:
                raise
            except CheckpointError as error:  # it may be the user's, such as JSON lines
                is_unfetched = name.endswith(_ARCHIVES) and LFS_POINTER in error.args
                if name in self.names and (is_data or is_unfetched):
                    if self.source.strict or self.source.is_one_file:
                        raise
                    self.unreadable[name] = error
        if not contents and not self.unreadable:
            raise UsageError(f"{self} holds no checkpoint.")
        return contents

    def tree(self) -> Any:
        """Returns the contents of a lone file, or a dict of files and subfolders."""
        root: dict[str, Any] = {}
        for name, contents in self.everything().items():
            *folders, file = name.split("/")
            level = root
            for folder in folders:
                level = level.setdefault(folder, {})
            level[file] = contents
        return root[self.source.origin.name] if self.source.is_one_file else root
