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


def confine() -> None:
    """Set this process's environment, with a scratch folder that is removed at exit."""
    if _MARK in os.environ:
        return
    # A short name: Ray's socket paths, which lie below it, may not exceed 107 bytes.
    scratch = tempfile.mkdtemp(prefix="rc")
    atexit.register(shutil.rmtree, scratch, ignore_errors=True)
    # Without this file in HOME, Ray asks cloud metadata services who the provider is.
    Path(scratch, "ray_bootstrap_config.yaml").write_text("provider:\n  type: local\n")
    os.environ.update(
        {_MARK: scratch},
        HOME=scratch,
        TMPDIR=scratch,
        RAY_TMPDIR=scratch,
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
