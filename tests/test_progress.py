"""Progress is logged at INFO, and shown unless the program's own logging says otherwise."""

import subprocess
import sys

import pytest

BOTH, ONE = ["progress 1", "trouble"], ["trouble"]


@pytest.mark.parametrize(
    ("setup", "shown"),
    [
        ("", BOTH),
        ("basicConfig(level=INFO, format='%(levelname)s')", ["INFO", "WARNING"]),
        ("basicConfig(level=WARNING, format='%(message)s')", BOTH),
        ("getLogger('rllib_ckpt').setLevel(INFO)", BOTH),
        ("getLogger('rllib_ckpt').setLevel(WARNING)", ONE),
        ("getLogger().setLevel(ERROR)", []),
        ("disable(INFO)", ONE),
    ],
)
def test_the_program_decides_what_is_shown(setup, shown):
    script = (
        f"from logging import *\nfrom rllib_ckpt.errors import logger\n{setup}\n"
        "logger.info('progress %d', 1)\nlogger.warning('trouble')"
    )
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert done.stderr.splitlines() == shown
