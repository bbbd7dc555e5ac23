"""A run is killed, its script is edited, and a new process resumes it."""

import json
import signal
import subprocess
import sys

import pytest
import ray

from tests.configs import STACKS

EDITS = ["reward", "constant", "renamed", "layer", "runners"]


@pytest.mark.slow
@pytest.mark.parametrize("stack", STACKS)
def test_each_edit_takes_effect_and_nothing_learned_is_lost(cluster, stack, tmp_path):
    def launch(edits):
        address = ray.get_runtime_context().gcs_address
        arguments = [stack, tmp_path, address, str(len(edits) + 1), *edits]
        command = [sys.executable, "-m", "tests.user_state.script", *arguments]
        done = subprocess.run(command, capture_output=True, text=True, timeout=300)
        assert done.returncode == -signal.SIGKILL, done.stderr
        return [json.loads(line) for line in done.stdout.splitlines() if line.startswith("{")]

    _, killed = launch([])
    assert killed.pop("return") == -1.0 and killed["level"] > 0 < killed["optimizer steps"]
    for count, edit in enumerate(EDITS, 1):
        resumed, trained = launch(EDITS[:count])
        if edit == "constant":
            killed["watch"]["patience"] = 50
        if edit == "layer":
            killed["tensors"] += 4
        assert resumed == killed, edit
        assert trained.pop("return") == 2.0 and trained["watch"]["waited"] == count + 1
        killed = trained
