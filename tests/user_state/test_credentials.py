"""A credential is not saved, and no message prints it."""

import functools
import json
import os
import subprocess
import sys
import types

import gymnasium as gym
import pytest
import ray
from gymnasium.envs.classic_control import CartPoleEnv
from ray.rllib.callbacks.callbacks import RLlibCallback

import rllib_ckpt as rc
from rllib_ckpt import credentials
from rllib_ckpt.rllib.runners import runner_envs
from tests.configs import STACKS, brief
from tests.user_state.test_saving_unasked import callback_of, restored_from

OLD, NEW = "made-up-old-0123456789", "made-up-new-0123456789"


def holds(folder, text=OLD):
    return [each.name for each in folder.rglob("*.*") if text.encode() in each.read_bytes()]


@pytest.mark.parametrize(
    "name", ["token", "HF_TOKEN", "apiKey", "x-api-key", "_db_password", "auth"]
)
def test_names_that_mark_one(name):
    assert credentials.without({name: "s3cret"}) == {name: "<secret>"}


@pytest.mark.parametrize(
    "name", ["obs_key", "pad_token", "token_path", "tokenizer", "author", "PWD"]
)
def test_names_that_do_not(name):
    assert credentials.without({name: "a longer text"}) == {name: "a longer text"}


@pytest.mark.parametrize(
    "settings",
    [
        {"openai_key": f"{OLD}4"},
        {"credentials": {"pw": f"{OLD}4", "port": 22}},
        {"client": types.SimpleNamespace(token=f"{OLD}4")},
        {"make": functools.partial(dict, api_key=f"{OLD}4")},
    ],
)
def test_other_places_in_a_config(settings):
    assert "made-up" in repr(settings) and "made-up" not in repr(credentials.without(settings))


class Guessing(CartPoleEnv):
    def __init__(self, config=None):
        super().__init__()

    def reset(self, **kwargs):
        self.secret = "banana"
        return super().reset(**kwargs)


def test_a_games_own_secret_is_named_as_why_it_is_not_exact(build, tmp_path, said):
    build(brief().environment(Guessing), 1, exact_resume=True).save(tmp_path)
    assert "`secret` of the env Guessing" in said()[0] and "checkpoint_attributes" in said()[0]


class Notifying(RLlibCallback):
    def __init__(self):
        self.session, self.is_signed_in = {"calls": 0}, False

    def on_train_result(self, **kwargs):
        if not self.is_signed_in:
            self.is_signed_in, self.what = True, os.environ["DEMO_TOKEN"]
        self.session.setdefault("header", f"Bearer {self.what}")
        self.session.setdefault("password", self.what[::-1])
        self.session["calls"] += 1


@pytest.mark.parametrize("stack", STACKS)
def test_one_in_a_callback_stays_behind(build, stack, tmp_path, monkeypatch, said):
    monkeypatch.setenv("DEMO_TOKEN", OLD)
    report = rc.verify(saved := build(config := brief("PPO", stack).callbacks(Notifying), 1))
    saved.save(tmp_path)
    assert report.ok and holds(tmp_path) == holds(tmp_path, OLD[::-1]) == []
    monkeypatch.setenv("DEMO_TOKEN", NEW)
    (restored := build(config)).restore(tmp_path)
    restored.train()
    session = {"calls": 2, "header": f"Bearer {NEW}", "password": NEW[::-1]}
    assert callback_of(restored).session == session
    told = f"{report} {report.to_dict()} {said()}"
    assert "made-up" not in told and "pu-edam" not in told


def test_a_listed_one_is_saved(build, tmp_path):
    class Listing(RLlibCallback):
        checkpoint_attributes, token = ("token",), None

    callback_of(saved := build(config := brief().callbacks(Listing))).token = OLD
    assert callback_of(restored_from(build, saved, config, tmp_path)).token == OLD
    callback_of(saved).token = NEW
    (found,) = rc.diff(tmp_path, saved)
    assert "made-up" not in f"{found} {found.to_dict()}"


class Remote(gym.Wrapper):
    def __init__(self, config):
        super().__init__(gym.make("CartPole-v1"))
        self.config, self.login = config, config["api_key"]


def key_of(algorithm):
    env = runner_envs.sub_envs(algorithm.env_runner)[0]
    return env.get_wrapper_attr("login"), env.get_wrapper_attr("config")["api_key"]


@pytest.mark.parametrize("stack", STACKS)
def test_one_in_the_config_can_be_rotated_and_is_nowhere(build, stack, tmp_path, said):
    def config(key):
        return brief("PPO", stack).environment(Remote, env_config={"api_key": key})

    saved = build(config(OLD), 1, exact_resume=True)
    restored = restored_from(build, saved, config(NEW), tmp_path / "saved", exact_resume=True)
    assert key_of(restored) == (NEW, NEW) and said() == []
    build(config(OLD), stock=True).save(str(tmp_path / "stock"))
    for name in ("saved", "stock"):
        rc.export(tmp_path / name, tmp_path / f"{name}-plain")
        told = json.dumps(
            [rc.inspect(tmp_path / name), rc.diff(tmp_path / name, restored)], default=repr
        )
        assert holds(tmp_path / f"{name}-plain") == [] and "made-up" not in told
    assert holds(tmp_path / "saved") == [] and holds(tmp_path / "stock")


@pytest.mark.parametrize("stack", STACKS)
def test_a_saved_config_reads_its_variable_again(build, stack, tmp_path, monkeypatch):
    monkeypatch.setenv("SIM_API_KEY", OLD)
    config = brief("PPO", stack).environment(Remote, env_config={"api_key": OLD})
    (saved := build(config)).save(tmp_path)
    monkeypatch.setenv("SIM_API_KEY", NEW)
    for load in (type(saved).from_checkpoint, lambda path: rc.load_algorithm(path, trusted=True)):
        loaded = load(tmp_path)
        assert key_of(loaded) == (NEW, NEW)
        loaded.stop()
    monkeypatch.delenv("SIM_API_KEY")
    with pytest.raises(rc.CheckpointError, match=r"api_key \(\$SIM_API_KEY is not set"):
        type(saved).from_checkpoint(tmp_path)


@pytest.mark.slow
@pytest.mark.parametrize("stack", STACKS)
def test_those_of_a_script_that_is_pickled_by_value(cluster, stack, tmp_path):
    def uses(job, token):
        command = [sys.executable, "-m", "tests.user_state.script_with_keys", stack, saved, job]
        address = ray.get_runtime_context().gcs_address
        variables = {**os.environ, "DEMO_TOKEN": token, "RAY_ADDRESS": address}
        done = subprocess.run(command, capture_output=True, text=True, env=variables, timeout=300)
        assert done.returncode == 0, done.stderr
        return json.loads(done.stdout.partition("uses ")[2].splitlines()[0])

    saved = tmp_path / "saved"
    assert uses("save", OLD) == [OLD, "made-up-typed-save", "made-up-own-save", "banana", "save"]
    rc.export(saved, tmp_path / "plain")
    assert holds(tmp_path, OLD) == holds(tmp_path, "made-up-typed") == []
    assert holds(tmp_path, "made-up-own") == [] and rc.verify(saved).ok
    assert uses("load", NEW) == [NEW, "made-up-typed-load", "made-up-own-load", "banana", "save"]
