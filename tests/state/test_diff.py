"""`diff` and `rllib-ckpt diff`."""

import copy
import json
import pickle

import cloudpickle
import numpy as np
import pytest
import torch
from click.testing import CliRunner
from ray.rllib.algorithms.ppo import PPOConfig

import rllib_ckpt as rc
from rllib_ckpt.cli import main
from rllib_ckpt.rllib.pickling import relinking
from tests.configs import STACKS, brief
from tests.evaluation.test_opponents import Duel
from tests.reading import files


def config(new):
    return (
        PPOConfig()
        .api_stack(new, new)
        .environment("CartPole-v1")
        .env_runners(num_env_runners=0)
        .training(train_batch_size=32, minibatch_size=16, num_epochs=1)
        .debugging(seed=0, log_sys_usage=False)
    )


def small(new, ours):
    made = config(new)
    if new:
        made.rl_module(model_config={"fcnet_hiddens": [8]})
    else:
        made.training(model={"fcnet_hiddens": [8]})
        if ours:  # stock empties the filter's buffer when it saves
            made.env_runners(observation_filter="MeanStdFilter")
    return rc.enable(made, verify_every=0) if ours else made


def paths(differences):
    return [difference.path for difference in differences]


@pytest.mark.parametrize("ours", [True, False], ids=["ours", "stock"])
@pytest.mark.parametrize("new", [True, False], ids=["new", "old"])
def test_algorithms_and_checkpoints(tmp_path, cluster, new, ours):
    first, second = small(new, ours).build_algo(), small(new, ours).training(gamma=0.5).build_algo()
    assert paths(rc.diff(first, second))[0] == "config/gamma"
    assert all("gamma" in path for path in paths(rc.diff(first, second)))

    first.train()
    saved = first.save(str(tmp_path / "a"))
    first.save(str(tmp_path / "b"))
    assert rc.diff(tmp_path / "a", tmp_path / "b") == []
    assert rc.diff(first, saved) == []

    first.train()
    found = {difference.path: difference for difference in rc.diff(tmp_path / "a", first)}
    assert (found["iteration"].expected, found["iteration"].found) == (1, 2)
    bias = "default_policy/pi.net.mlp.0.bias" if new else "weights/_logits._model.0.bias"
    assert any(path.endswith(bias) and d.size > 0 for path, d in found.items())
    assert any(path.endswith("exp_avg") for path in found)
    assert not any(path.startswith("config") or "timer" in path for path in found)
    first.stop()
    second.stop()


def test_a_changed_file_is_found_by_path_and_as_damage(tmp_path, cluster):
    algorithm = small(new=True, ours=True).build_algo()
    for name in "ab":
        algorithm.save_to_path(tmp_path / name)
    algorithm.stop()
    inner = "learner_group/learner/rl_module/default_policy"
    file = tmp_path / "b" / inner / "module_state.pkl"
    weights = rc.load(file)
    weights["pi.net.mlp.0.bias"] = weights["pi.net.mlp.0.bias"] + np.float32([0, 0.25])
    file.write_bytes(pickle.dumps(weights))

    command = ["diff", str(tmp_path / "a"), str(tmp_path / "b"), "--json"]
    result = CliRunner().invoke(main, command, catch_exceptions=False)
    damage, weight = json.loads(result.stdout)["differences"]
    assert result.exit_code == 1
    assert damage["path"] == f"{inner}/module_state.pkl"
    assert weight["path"] == f"{inner}/pi.net.mlp.0.bias"
    assert weight["size"] == pytest.approx(0.25)

    same = CliRunner().invoke(main, ["diff", str(tmp_path / "a"), str(tmp_path / "a")])
    assert (same.exit_code, same.output) == (0, "The weights are identical.\nNo differences.\n")


def test_states_and_modules():
    net = torch.nn.Linear(2, 1)
    other = copy.deepcopy(net)
    assert rc.diff(net, other) == []
    other.bias.data += 1
    assert paths(rc.diff(net, other)) == ["bias"]
    assert paths(rc.diff({"a": [1, None], 0: 1}, {"a": [1, 2.0], 0: 1})) == ["a/1"]


def test_objects_and_code_in_files(tmp_path):
    def write(name, agent, function):
        optimizer = torch.optim.SGD(agent.net.parameters(), momentum=0.9)
        agent.net.bias.grad = torch.zeros(2)
        optimizer.step()
        agent.itself = agent
        (tmp_path / name).write_bytes(cloudpickle.dumps([agent, function, optimizer]))
        return tmp_path / name

    agent = files.Agent()
    first = write("a", agent, lambda x: x + 1)
    assert rc.diff(first, write("b", agent, lambda x: x + 1)) == []
    agent.steps = 8
    assert paths(rc.diff(first, write("c", agent, lambda x: x + 2))) == ["0/steps", "1"]


def test_values_shared_without_end_are_refused(tmp_path, monkeypatch):
    monkeypatch.setattr("rllib_ckpt.reading.contents.MAX_REPEATS", 1000)
    data = [0]
    for _ in range(12):
        data = [data, data]
    (tmp_path / "a").write_bytes(pickle.dumps(data))
    with pytest.raises(rc.CheckpointError, match="too tangled"):
        rc.diff(tmp_path / "a", tmp_path / "a")


class LongDuel(Duel):
    def reset(self, *, seed=None, options=None):
        self.left, self.np_random = 7, np.random.default_rng(0)
        return super().reset(seed=0)

    def step(self, actions):
        self.left -= 1
        seen, rewards, _, *rest = super().step(actions)
        return seen, rewards, {"__all__": not self.left}, *rest


@pytest.mark.ray_version
@pytest.mark.parametrize("many", [False, True], ids=["one agent", "several"])
@pytest.mark.parametrize("stack", STACKS)
def test_an_exact_resume_leaves_no_difference(build, stack, many, tmp_path):
    def built(iterations):
        config = brief("PPO", stack, "multi").environment(LongDuel) if many else brief("PPO", stack)
        config.evaluation(evaluation_interval=1, evaluation_duration=1)
        return build(config, iterations, exact_resume=True)

    built(2).save(tmp_path / "straight")
    built(1).save(tmp_path / "early")
    (resumed := built(0)).restore(tmp_path / "early")
    resumed.train()
    assert list(map(str, rc.diff(tmp_path / "straight", resumed))) == []
    found = paths(rc.diff(tmp_path / "straight", tmp_path / "early"))
    assert any("/flight/envs/" in path for path in found)
    assert any("/flight/fields/" in path for path in found)
    resumed.restore(tmp_path / "early")  # an env's arrays are now views of what was read
    assert list(map(str, rc.diff(tmp_path / "early", resumed))) == []


BOARD = np.arange(24.0).reshape(2, 3, 4)


@pytest.mark.parametrize(
    "view", [BOARD[:], BOARD[1, ::-1, 1::2], BOARD.T, BOARD[1, 2, 3, ...], BOARD.view("i4")[1]]
)
def test_a_view_is_compared_by_what_it_shows(view, tmp_path):
    (tmp_path / "view").write_bytes(relinking.dumps({"seen": view}, {}, {id(BOARD.base)}))
    for name, value in {"same": view.copy(), "other": view[...] + np.ones_like(view)}.items():
        (tmp_path / name).write_bytes(pickle.dumps({"seen": np.asarray(value)}))
    assert rc.diff(tmp_path / "view", tmp_path / "same") == []
    assert len(rc.diff(tmp_path / "view", tmp_path / "other")) == 1
