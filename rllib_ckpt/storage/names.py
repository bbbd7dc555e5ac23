"""What RLlib's files and our additions to them are called."""

import os
import posixpath
import re

# Our one key in each of RLlib's state dicts, and in the config.
KEY = "rllib_ckpt"
MANIFEST = "rllib_ckpt.json"
# Inside a checkpoint's folder during a save, or after a killed one.
DRAFT = ".rllib_ckpt.draft"
PENDING = ".rllib_ckpt.next"

# How the folders begin that a `Run` writes: those that it keeps, and the one that rolls on.
NUMBERED = "checkpoint_"
RESUME_POINT = "resume_point_"

DEFAULT_ID = "default_policy"
LEARNER = "learner_group/learner"
INFO = "rllib_checkpoint.json"
CONSTRUCTOR = "class_and_ctor_args.pkl"
ALGORITHM_STATE = "algorithm_state.pkl"
POLICY_STATE = "policy_state.pkl"

# The files that tell an algorithm's folder, and those that tell a component's.
ALGORITHM = re.compile(r"rllib_ckpt\.json|algorithm_state\.\w+|\.is_checkpoint|checkpoint-\d+")
COMPONENT = re.compile(r"rllib_checkpoint\.json|policy_state\.\w+|class_and_ctor_args\.pkl")
# What only the new stack writes.
NEW_STACK = re.compile(r"class_and_ctor_args\.pkl|(learner_group|\w*env_runner|\w+_connector)/.*")
_OTHER = re.compile(r"metadata\.json|.*\.tune_metadata|.*replay_buffer\.pkl")
_BUFFER = re.compile(r"(local_)?replay_buffer\.pkl")
_SEGMENT = re.compile(r"(local_)?replay_buffer/segment-[0-9a-f-]+\.pkl")
_STATE = re.compile(r"(.*/)?((algorithm|module|policy)_)?state\.(pkl|pt|msgpa?ck)")


def is_state_file(name: str) -> bool:
    """Tells whether a file holds a component's state, in any release from Ray 2.1 on."""
    return bool(_STATE.fullmatch(name))


def is_buffer_file(name: str) -> bool:
    """Tells whether a name is that of a replay buffer's file, or of a segment."""
    return bool(_BUFFER.fullmatch(name)) or is_segment(name)


def is_segment(name: str) -> bool:
    return bool(_SEGMENT.fullmatch(name))


def is_rllib_file(name: str) -> bool:
    if is_state_file(name) or is_segment(name):
        return True
    file = posixpath.basename(name)
    return any(p.fullmatch(file) for p in (ALGORITHM, COMPONENT, _OTHER))


def is_litter(name: str) -> bool:
    """Tells whether a file is, or lies in, what macOS or git leaves beside a copy."""
    return any(part.startswith("._") or part in ("__MACOSX", ".git") for part in name.split("/"))


def is_scratch(name: str) -> bool:
    """Tells whether a file is, or lies in, what a save works with beside the checkpoint."""
    return any(part == PENDING or part.startswith(DRAFT) for part in name.split("/"))


def is_inside(name: str) -> bool:
    """Tells whether joining a name to a folder gives a path in that folder."""
    name = name.replace(os.sep, "/")
    leaves = [part == ".." or os.path.splitdrive(part)[0] for part in name.split("/")]
    return not posixpath.isabs(name) and not any(leaves)
