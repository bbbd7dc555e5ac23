"""The readers of the two API stacks' files. Each is a module that has what `Layouts` lists."""

from typing import Any, Protocol

from rllib_ckpt.reading.releases.folders import Folder
from rllib_ckpt.reading.releases.stacks import new_layouts, old_layouts
from rllib_ckpt.reading.releases.view import Checkpoint
from rllib_ckpt.storage.names import CONSTRUCTOR

# Each era's name, the files that tell it, and its reader. The first row that matches applies.
ERAS = [
    ("component tree", r"(learner_group|env_runner)/.*", new_layouts.read_tree),
    ("first Learner", r"learner/module_state/.*", new_layouts.read_first_learner),
    ("policy folders", r"algorithm_state\.\w+|policies/.*", old_layouts.read_folder),
    ("one policy", r"policy_state\.\w+", old_layouts.read_policy),
    ("one module", r"module_state\.\w+", new_layouts.read_module),
    ("single file", r".*", old_layouts.read_single_file),
]


class Layouts(Protocol):
    def outline(self, folder: Folder) -> Checkpoint:
        """Reads the algorithm's own files, and none of a network or a connector."""

    def require_parts(self, folder: Folder) -> None:
        """Raises if a part that the algorithm names is missing. It reads no weights."""

    def complete(self, checkpoint: Checkpoint, given: dict[str, Any], optimizers: bool) -> None:
        """Completes what an era's reader has made, once its algorithm and framework are known.

        Args:
            given: Settings that take the place of the saved ones.
            optimizers: Whether to read the optimizers too, if they have files of their own.
        """


def layouts_of(saved: Checkpoint | Folder) -> Layouts:
    """Returns the reader of a checkpoint, or of the folder of a whole algorithm."""
    is_new = CONSTRUCTOR in saved.names if isinstance(saved, Folder) else saved.stack == "new"
    if is_new:
        return new_layouts
    return old_layouts
