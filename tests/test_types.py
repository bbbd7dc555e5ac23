"""What mypy catches, in a user's file and in this package."""

import re
import subprocess
import sys
from pathlib import Path

import pytest

import rllib_ckpt as rc

ROOT = Path(__file__).parent.parent
# Each line with a comment is to give an error with that code, and no other line any.
PROGRAM = """
from pathlib import Path
from typing import Protocol

import rllib_ckpt as rc
from rllib_ckpt import schema
from rllib_ckpt.rllib.stacks import Stack, old

class Wider(Stack, Protocol):
    def a_new_method(self) -> None: ...

class Mine(rc.PPO):
    checkpoint_attributes = ("rounds",)

def use(extras: schema.AlgorithmExtras) -> None:
    rc.load_policy(Path("run"), "p0", trusted=True).act([0.0])
    rc.load_policy(1, 2, 3, 4, 5, 6, 7)  # call-arg
    rc.load_policy("run", trustd=True)  # call-arg
    rc.load_policy(1)  # arg-type
    rc.load_polcy("run")  # attr-defined
    rc.verify("run").okay  # attr-defined
    Mine().restore_from_path("run", componnt="p0")  # call-arg
    extras["runners"]["train"][0]["exact"]["rngs"]["torch"]
    extras["runers"]  # typeddict-item
    extras["runners"]["train"][0]["exact"]["flihgt"] = b""  # typeddict-unknown-key
    lacking: Wider = old  # assignment
"""


@pytest.mark.slow
def test_mypy_catches_each_mistake(tmp_path):
    names = [f"reveal_type(rc.{name})" for name in rc.__all__]
    (file := tmp_path / "program.py").write_text(PROGRAM + "\n".join(names))
    command = [sys.executable, "-m", "mypy", "--no-implicit-reexport", file]
    output = subprocess.run(command, cwd=ROOT, capture_output=True, text=True).stdout
    found = re.findall(r"program\.py:(\d+): error: .*\[([a-z-]+)\]", output)
    lines = enumerate(PROGRAM.splitlines(), 1)
    expected = {(str(number), line.split("# ")[1]) for number, line in lines if "# " in line}
    assert expected <= set(found) and {n for n, _ in found} == {n for n, _ in expected}, output
    assert "a_new_method" in output
    revealed = re.findall(r'Revealed type is "(.*)"', output)
    assert len(revealed) == len(names) and "Any" not in revealed
