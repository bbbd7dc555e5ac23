"""The commit of the user's code."""

import os
import subprocess
import sys
from pathlib import Path

from rllib_ckpt.schema import Facts

_SECONDS = 10
# Other files that git does not track, such as the run's own, leave a tree clean.
_CODE = ":/*.py", ":/*.ipynb", ":/*.yaml", ":/*.yml"


def facts() -> Facts:
    """Of the repository around the script, or else around the folder that it was started in."""
    script = getattr(sys.modules["__main__"], "__file__", None)
    folders = [os.environ.get("TUNE_ORIG_WORKING_DIR", ".")]  # a trial works in another
    if script and not Path(script).is_relative_to(sys.prefix):  # as a command or a Ray worker is
        folders.insert(0, str(Path(script).parent))
    for folder in folders:
        try:
            status = _git(folder, "status", "--porcelain=2", "--branch", "--untracked-files=no")
            new = _git(folder, "ls-files", "--others", "--exclude-standard", "--", *_CODE)
        except (OSError, subprocess.SubprocessError):  # no git, or no repository
            continue
        if (commit := status[0].split()[-1].decode()) != "(initial)":
            changed = [line for line in status if not line.startswith(b"#")]
            return {"git": {"commit": commit, "clean": not changed and not new}}
    return {}


def _git(folder: str, *arguments: str) -> list[bytes]:
    command = ["git", "--no-optional-locks", "-C", folder, *arguments]
    done = subprocess.run(command, capture_output=True, check=True, timeout=_SECONDS)
    return done.stdout.splitlines()
