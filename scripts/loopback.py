"""Keep Ray on loopback. Tests, benchmarks and the demo call `confine()` before importing ray.

As a program it runs a command that way: `python scripts/loopback.py COMMAND...`.
"""

import atexit
import os
import shutil
import signal
import subprocess
import sys
import tempfile
from pathlib import Path

_MARK = "RLLIB_CKPT_SCRATCH"


def confine(part: str = "", below: str | None = None) -> None:
    """Set this process's environment, with a scratch folder that is removed at exit.

    It lies `below` a folder, by default that for temporary files. Children share it. Those that
    start a Ray each, side by side, name a `part` each.
    """
    if _MARK not in os.environ:
        # A short name: Ray's socket paths, which lie below it, may not exceed 107 bytes.
        os.environ[_MARK] = tempfile.mkdtemp(prefix="rc", dir=below)
        atexit.register(shutil.rmtree, os.environ[_MARK], ignore_errors=True)
    elif not part:
        return
    (scratch := Path(os.environ[_MARK], part)).mkdir(exist_ok=True)
    # Without this file in HOME, Ray asks cloud metadata services who the provider is.
    (scratch / "ray_bootstrap_config.yaml").write_text("provider:\n  type: local\n")
    os.environ.update(
        dict.fromkeys(("HOME", "TMPDIR", "RAY_TMPDIR"), str(scratch)),
        RAY_USAGE_STATS_ENABLED="0",
        RAY_USAGE_STATS_REPORT_URL="http://127.0.0.1:9/",
        RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER="0",  # makes 127.0.0.1 the node's address
        GLOO_SOCKET_IFNAME="lo",
        AWS_EC2_METADATA_DISABLED="true",
    )
    tempfile.tempdir = None


if __name__ == "__main__":
    confine()
    command = subprocess.Popen(sys.argv[1:])
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl-C is for the command to handle
    sys.exit(command.wait())
