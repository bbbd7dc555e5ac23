"""Run files as people mistype them, paste them and save them."""

import subprocess
import sys

import pytest

from rllib_ckpt.cli import runfile
from tests.cli.test_train import PBT, run

HEAD = "algorithm: PPO\nenv: CartPole-v1\n"
FREE = HEAD + "config:\n  env_config:\n"


def chain(line, count):
    """Each line refers to the one before."""
    lines = [f"    a{i}: &a{i} {line.replace('*', f'*a{i - 1}')}\n" for i in range(1, count)]
    return FREE + "    a0: &a0 {x: 1}\n" + "".join(lines)


WRONG = {
    "bad date": (HEAD + "iterations: 2020-13-45", "line 3: 2020-13-45 is not a valid date"),
    "bad date as a key": (FREE + "    2021-02-30: 1", "line 5: 2021-02-30 is not a valid date"),
    "bad tag": (HEAD + "keep: !!bool maybe", "line 3: maybe is not a valid bool"),
    "bad escape": (HEAD + 'best: "\\UFFFFFFFF"', "line 3: this is not valid YAML"),
    "alias of itself": (HEAD + "keep: &x [*x]", "line 3: the alias *x is inside its own anchor"),
    "merge of itself": (HEAD + "config: &x {<<: *x}", "inside its own anchor"),
    "deep": ("a: " + "[" * 5000, "nested more than 50 deep"),
    "deep by aliases": (chain("[*]", 2000), "nested more than 50 deep"),
    "runaway aliases": (chain("[*, *, *, *]", 30), "too many values"),
    "runaway merges": (chain("{<<: [*, *, *, *]}", 20), "too many values"),
    "huge file": (HEAD + "#" * 2_000_000, "more than 1 MB"),
    "huge integer": (HEAD + "iterations: 0x" + "f" * 5000, "too large"),
    "huge float": (HEAD + "config: {lr: 1e999}", "too large"),
    "huge count": (HEAD + "keep: 1e30", "or less"),
    "huge text": ("env: a\nalgorithm: " + "1" * 50_000 + "x", "is not valid"),
    "list as a key": (HEAD + "[a]: 1", "line 3: expected a name as the key"),
    "template": (HEAD + "keep: {{ n: 1 }}", "line 3: expected a name as the key"),
    "empty lr": (HEAD + "config:\n  lr:\n  seed: 0", "line 4: `config.lr` has no value"),
    "empty env": ("algorithm: PPO\nenv:", "line 2: `env` has no value"),
    "empty keep": (HEAD + "keep:  # three?", "line 3: `keep` has no value"),
    "empty item": (HEAD + "config:\n  hiddens:\n  - 8\n  -", "`config.hiddens.1` has no value"),
    "null count": (HEAD + "config: {num_epochs: null}", "num_epochs: expected a whole number"),
    "null lr": (HEAD + "config: {lr: null}", "config.lr: expected a number"),
    "nbsp as indentation": (HEAD + "config:\n\xa0\xa0lr: 1", "line 4: found an invisible"),
    "nbsp after a colon": (HEAD + "keep:\xa01\nmode: max", "U+00A0 (non-breaking space)"),
    "nbsp at the end": ("algorithm: PPO\xa0\r\nenv: a", "line 1: found an invisible"),
    "nbsp after quotes": (HEAD + "best: 'a'\xa0", "U+00A0"),
    "nbsp after an anchor": (HEAD + "keep: &n\xa01", "U+00A0"),
    "zero width": (HEAD + "\u200bkeep: 1", "U+200B (zero width space)"),
    "second BOM": (HEAD + "\ufeffkeep: 1", "U+FEFF"),
    "tab": (HEAD + "config:\n\tlr: 1", "line 4: found an invisible character, U+0009 (tab)"),
    "control": (HEAD + "\x1a", "line 3: found an invisible character, U+001A"),
    "cp1252": ((HEAD + "keep:\xa01").encode("cp1252"), "line 3: not UTF-8 text (byte 0xa0)"),
    "NaN limit": (HEAD + "stop: {time_total_s: .nan}", "stop.time_total_s: expected a number"),
    "NaN in quotes": (HEAD + "stop: {time_total_s: 'nan'}", "expected a number"),
    "keep_best of 0": (HEAD + "keep_best: 0", "keep_best: expected 1 or more"),
    "keep_every of auto": (HEAD + "keep_every: auto", "keep_every: expected a whole number"),
    "keep_every with pbt": (HEAD + f"keep_every: 2\n{PBT}", "keep_every: a PBT run keeps all"),
}


def written(folder, text):
    (file := folder / "run.yaml").write_bytes(text if isinstance(text, bytes) else text.encode())
    return str(file)


@pytest.mark.parametrize("name", WRONG)
def test_one_line_names_the_cause_and_the_place(tmp_path, name):
    text, message = WRONG[name]
    code, said = run("train", written(tmp_path, text), "--verbose", "--output", tmp_path / "out")
    assert code == 2 and message in said and said.count("\n") == 1 and len(said) < 1300


def test_the_answer_does_not_wait_for_ray(tmp_path):
    script = (
        "import sys; from rllib_ckpt.cli import main;"
        "print(main(['train', sys.argv[1]], standalone_mode=False), 'ray' in sys.modules)"
    )
    file = written(tmp_path, WRONG["empty lr"][0])
    assert subprocess.check_output([sys.executable, "-c", script, file], text=True) == "2 False\n"


def test_the_help_does_not_wait_for_numpy():
    script = (
        "import sys; from rllib_ckpt.cli import main;"
        "main(['--help'], standalone_mode=False);"
        "print({'numpy', 'yaml'} & set(sys.modules))"
    )
    assert subprocess.check_output([sys.executable, "-c", script], text=True).endswith("set()\n")


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_what_is_meant_stays(tmp_path, encoding):
    text = FREE + (
        "    base: &base {a: 1, b: 2}  # a\xa0comment\n"
        "    merged: {<<: *base, b: 3}\n"
        "    quoted: 'a\xa0b'\n"
        "    block: |\n      a\xa0b\n"
        "    unset:\n"
        "  grad_clip: null\n"
        "  model_config:\n"
        "stop:\nkeep: null\nkeep_best: 2\nkeep_every: 1e2\n"
    )
    found = runfile.read(written(tmp_path, text.encode(encoding)))
    assert found["config"]["env_config"] == {
        "base": {"a": 1, "b": 2},
        "merged": {"a": 1, "b": 3},
        "quoted": "a\xa0b",
        "block": "a\xa0b\n",
        "unset": None,
    }
    assert found["config"]["grad_clip"] is None and found["stop"] == {} and "keep" not in found
    assert (found["keep_best"], found["keep_every"]) == (2, 100)


@pytest.mark.parametrize(
    "setting, message",
    [("lr=", "has no value"), ("lr=2020-13-45", "valid date"), ("lr=1\xa0", "U+00A0")],
)
def test_a_wrong_set(tmp_path, setting, message):
    code, said = run("migrate", tmp_path, tmp_path / "out", "--set", setting)
    assert code == 2 and "--set lr" in said and message in said
