"""An old-stack checkpoint moves to the new API stack with all that it has learned."""

import json
import shutil

import gymnasium as gym
import numpy as np
import pytest
import torch
from ray.rllib.algorithms.algorithm import Algorithm
from ray.rllib.callbacks.callbacks import RLlibCallback
from ray.rllib.examples._old_api_stack.policy.random_policy import RandomPolicy
from ray.rllib.models.torch.fcnet import FullyConnectedNetwork
from ray.rllib.policy.policy import PolicySpec

import rllib_ckpt as rc
from rllib_ckpt.errors import UsageError
from rllib_ckpt.rllib.envs.nesting import layers
from rllib_ckpt.rllib.old_input import OldStackPreLearner
from rllib_ckpt.transfer.migrating import models
from tests.cli.test_train import run
from tests.configs import RELEASES, TwoCartPoles, brief, learner_of, target_updates, tiny, with_data
from tests.transfer import reuse_envs as envs
from tests.transfer.test_load_algorithm import logged

CONVS = {"conv_filters": [[4, [3, 3], 2], [6, [4, 4], 1]]}
WIDE_CONVS = {"conv_filters": [[4, [3, 3], 2], [3, [3, 3], 1]]}  # these leave 2x2 pixels


@pytest.fixture
def migrate(cluster):
    """`migrate(path, **overrides)` gives the Algorithm, whose `said` is what was logged."""
    made = []

    def migrate(path, **overrides):
        overrides = {"verify_every": 0, "trusted": True} | overrides
        with logged() as lines:
            made.append(rc.load_algorithm(path, api_stack="new", **overrides))
        [made[-1].said] = lines
        return made[-1]

    yield migrate
    for algorithm in made:
        algorithm.stop()


@pytest.fixture
def saved(build, tmp_path):
    def saved(config, iterations=2, **options):
        algorithm = build(config, iterations, **options)
        algorithm.save(str(tmp_path / "old"))
        return algorithm, tmp_path / "old"

    return saved


def with_moments(optimizers):
    """Each weight beside its own moments, whatever the names and the order of inputs."""
    found = []
    for optimizer in optimizers:
        for parameter, state in optimizer.state.items():
            columns = [parameter, *(v for v in state.values() if getattr(v, "ndim", 0))]
            rows = torch.stack([each.detach().flatten() for each in columns], 1).tolist()
            found.append((float(state["step"]), sorted(rows)))
    return sorted(found)


def steps_of(algorithm):
    optimizers = learner_of(algorithm)._named_optimizers.values()
    return {float(state["step"]) for each in optimizers for state in each.state.values()}


def assert_acts_alike(path, algorithm, policy_id=None, agent_id=None):
    old = rc.load_policy(path, policy_id, trusted=True)
    new = rc.load_policy(algorithm, policy_id, agent_id=agent_id)
    old.observation_space.seed(0)
    for _ in range(4):
        obs = old.observation_space.sample()
        expected, found = (each.act(obs, details=True)[1] for each in (old, new))
        name = "q_values" if "q_values" in found else "distribution_inputs"
        np.testing.assert_allclose(found[name], expected[name], rtol=1e-4, atol=1e-5)


CASES = {
    "PPO": lambda: brief("PPO", "old", "filter"),
    "shared, free log-std": lambda: brief(
        "PPO", "old", "box", model={"vf_share_layers": True, "free_log_std": True}
    ),
    "more layers": lambda: brief(
        "PPO", "old", model={"post_fcnet_hiddens": [6, 5], "fcnet_activation": "swish"}
    ),
    "LSTM": lambda: brief("PPO", "old", "lstm"),
    "CNN": lambda: brief("PPO", "old", env=envs.Pixels, model=CONVS),
    "CNN and LSTM": lambda: brief("PPO", "old", "lstm", env=envs.Pixels, model=WIDE_CONVS),
    "dict": lambda: brief("PPO", "old", "dict"),
    "unsorted dict": lambda: brief("PPO", "old", "filter", env=envs.Unsorted),
    "dict in the env's order": lambda: brief("PPO", "old", env=envs.UnsortedAlike),
    "one-hot": lambda: brief("PPO", "old", env="FrozenLake-v1"),
    "tuple": lambda: brief("PPO", "old", env="Blackjack-v1"),
    "soft Q": lambda: tiny("DQN", "old").env_runners(
        exploration_config={"type": "SoftQ", "temperature": 0.5}
    ),
    "grid": lambda: brief("PPO", "old", env=envs.Grid),
    "mixed actions": lambda: brief("PPO", "old", env=envs.MixedActions),
    "DQN": lambda: tiny("DQN", "old", "filter"),
    "DQN CNN": lambda: tiny("DQN", "old", env=envs.Pixels, model=CONVS),
    "plain DQN": lambda: tiny("DQN", "old", hiddens=[], dueling=False, n_step=2),
    "distributional": lambda: tiny("DQN", "old", num_atoms=5, dueling=False),
    "SAC": lambda: tiny("SAC", "old", q_model_config={"fcnet_hiddens": [6, 5]}),
    "discrete SAC": lambda: tiny("SAC", "old", env="CartPole-v1"),
    "one critic": lambda: tiny("SAC", "old", "filter", twin_q=False),
    "APPO": lambda: tiny("APPO", "old", use_kl_loss=True),
    "IMPALA": lambda: tiny("IMPALA", "old", "lstm", opt_type="rmsprop"),
}
QUICK = ("PPO", "CNN and LSTM", "unsorted dict", "tuple", "DQN", "SAC")


@pytest.mark.parametrize(
    "case",
    [
        pytest.param(c, marks=pytest.mark.ray_version if c in QUICK else pytest.mark.slow)
        for c in CASES
    ],
)
def test_it_brings_its_weights_and_moments_and_trains_on(case, saved, migrate, tmp_path):
    old, path = saved(CASES[case]())
    is_asynchronous = case in ("APPO", "IMPALA")
    if is_asynchronous:
        old.restore(str(path))  # its thread may have trained on
    new = migrate(
        path, **{"exploration_config": {"type": "EpsilonGreedy"}} if "soft" in case else {}
    )
    assert new.config.enable_rl_module_and_learner and new.iteration == 2
    assert type(new.get_module()).__module__.startswith("ray.rllib.algorithms.")
    expected = with_moments(old.get_policy()._optimizers)
    assert expected and with_moments(learner_of(new)._named_optimizers.values()) == expected

    before, sampled = steps_of(new), old._counters["num_env_steps_sampled"]
    result = new.train()
    assert sampled < result["num_env_steps_sampled_lifetime"] <= 2 * sampled
    assert rc.verify(new).ok and min(steps_of(new)) > max(before)
    new.save(str(tmp_path / "new"))
    policy = rc.load_policy(tmp_path / "new")  # with no trust
    assert policy.action_space.contains(policy.act(policy.observation_space.sample()))


@pytest.mark.parametrize("name", RELEASES[:-1])
def test_each_release_gives_its_actions_and_trains_on(name, samples, migrate):
    folder = samples / "releases" / name
    about, expected = (
        json.loads((folder / "about.json").read_text()),
        np.load(folder / "expected.npz"),
    )
    quick = {"num_env_runners": 0, "min_sample_timesteps_per_iteration": 8}
    if "1.10" in name:  # which saved no config
        quick |= {"env": "CartPole-v1", "model": {"fcnet_activation": "tanh"}}
        quick |= {} if "dqn" in name else {"num_sgd_iter": 1}
    if "ppo" not in name:  # or it would first fill its buffer again
        quick["learning_starts"] = 0
    quick["trusted"] = "adabelief" in name
    algorithm = migrate(folder / "checkpoint" / about["entry"], **quick)
    policy = rc.load_policy(algorithm)
    actions = [policy.act(obs) for obs in expected["obs"]]
    np.testing.assert_allclose(actions, expected["actions"], atol=1e-4)
    saved = about["optimizers"]
    first = (saved["default_policy"] if isinstance(saved, dict) else saved)[0]
    assert steps_of(algorithm) == set(first["step"])
    optimizer = next(iter(learner_of(algorithm)._named_optimizers.values()))
    assert type(optimizer).__name__ == first["class"].rpartition(".")[2]
    assert optimizer.param_groups[0]["lr"] == pytest.approx(first["lr"])
    result = algorithm.train()
    assert min(steps_of(algorithm)) > first["step"][0] and result["training_iteration"] == 3
    assert result["num_env_steps_sampled_lifetime"] > about["env_steps"]


@pytest.mark.slow
@pytest.mark.parametrize("name", ["BC", "MARWIL"])
def test_an_offline_run_trains_on_from_its_old_files(name, saved, migrate, tmp_path):
    old, path = saved(with_data(tiny(name, "old"), tmp_path / "data"))
    new = migrate(path, map_batches_kwargs={"concurrency": 1})
    assert_acts_alike(path, new)
    if name == "MARWIL":
        norm = learner_of(new).moving_avg_sqd_adv_norms_per_module["default_policy"]
        assert norm.item() == old.get_policy()._moving_average_sqd_adv_norm.item()
    before = steps_of(new)
    assert new.train()["training_iteration"] == 3 and min(steps_of(new)) > max(before)


def test_old_data_comes_by_episode_and_with_normalised_actions(tmp_path):
    config = with_data(tiny("BC", "old", "box"), tmp_path)
    config.action_space = gym.make("Pendulum-v1").action_space
    reader = object.__new__(OldStackPreLearner)
    reader.config = config
    [line] = next(tmp_path.iterdir()).read_text().splitlines()
    episodes = reader._episodes_in(line)
    assert [len(episode) for episode in episodes] == [8] * 8
    np.testing.assert_allclose(episodes[0]["actions"] * 2, json.loads(line)["actions"][:8], 1e-5)


@pytest.mark.parametrize("stock", [False, True])
def test_the_kl_coefficient_and_the_schedules_go_on(stock, saved, migrate):
    old, path = saved(brief("PPO", "old", "schedules", kl_target=10.0), stock=stock)
    learner, policy = learner_of(migrate(path)), old.get_policy()
    assert learner.curr_kl_coeffs_per_module["default_policy"].item() == pytest.approx(0.05)
    assert float(learner.get_optimizer().param_groups[0]["lr"]) == pytest.approx(policy.cur_lr)
    entropy = learner.entropy_coeff_schedulers_per_module["default_policy"].get_current_value()
    assert float(entropy) == pytest.approx(policy.entropy_coeff) and entropy < 0.1


def test_overrides_win_by_old_and_new_names(saved, migrate):
    _, path = saved(brief("PPO", "old", "schedules", kl_target=10.0))
    new = migrate(path, lr=0.5, kl_coeff=3.0, sgd_minibatch_size=4, train_batch_size=24)
    learner = learner_of(new)
    assert learner.get_optimizer().param_groups[0]["lr"] == 0.5
    assert learner.curr_kl_coeffs_per_module["default_policy"].item() == 3.0
    assert (new.config.minibatch_size, new.config.train_batch_size_per_learner) == (4, 24)
    with pytest.raises(rc.CheckpointError, match="Did you mean gamma"):
        migrate(path, gama=0.9)


def test_dqn_keeps_its_target_network_and_its_exploration(saved, migrate):
    exploration = {"epsilon_timesteps": 100, "final_epsilon": 0.1}
    old, path = saved(tiny("DQN", "old", exploration_config=exploration, adam_epsilon=1e-3), 3)
    new, policy = migrate(path), old.get_policy()
    module = learner_of(new).module["default_policy"]
    target = policy.target_model.advantage_module.A._model[0].weight
    assert torch.equal(module._target_af.net.mlp[2].weight, target)
    assert not torch.equal(module.af.net.mlp[2].weight, target)
    step = old._counters["last_target_update_ts"]
    assert step > 0 and target_updates(learner_of(new)) == {"default_policy": step}
    assert new.config.epsilon == [[0, 1.0], [100, 0.1]]
    assert learner_of(new).get_optimizer().param_groups[0]["eps"] == 1e-3
    assert "not carried: the replay buffer" in new.said and "target net" not in new.said


def test_sac_keeps_its_temperature_and_its_squashed_actions(saved, migrate, tmp_path):
    config = tiny("SAC", "old")
    config.optimization["entropy_learning_rate"] = 0.05
    old, path = saved(config)
    new, log_alpha = migrate(path), old.get_policy().model.log_alpha.item()
    assert learner_of(new).curr_log_alpha["default_policy"].item() == log_alpha != 0
    assert new.config.alpha_lr == 0.05
    new.save(str(tmp_path / "new"))
    rc.export(tmp_path / "new", tmp_path / "plain")
    assert not [name for name in rc.inspect(tmp_path / "plain")["imports"] if "rllib_ckpt" in name]
    obs = np.float32([1, 0, 8])
    action = old.compute_single_action(obs, explore=False)
    assert rc.load_policy(tmp_path / "new").act(obs) == pytest.approx(action, abs=1e-5)


def old_signature(agent_id, episode, worker, **kwargs):
    return {"left": "p0", "right": "p1"}[agent_id] if episode.episode_id >= 0 else "none"


def test_several_policies_keep_their_own_networks_filters_and_settings(saved, migrate):
    policies = {
        "p0": PolicySpec(),
        "p1": PolicySpec(config={"lr": 0.02, "model": {"fcnet_hiddens": [5, 3]}}),
    }
    config = brief("PPO", "old", "multi", "filter")
    old, path = saved(config.multi_agent(policies=policies, policy_mapping_fn=old_signature))
    new = migrate(path)
    assert_acts_alike(path, new, "p0", "left")
    assert_acts_alike(path, new, "p1", "right")
    optimizers = [old.get_policy(i)._optimizers[0] for i in policies]
    assert with_moments(learner_of(new)._named_optimizers.values()) == with_moments(optimizers)
    assert learner_of(new).get_optimizer("p1").param_groups[0]["lr"] == 0.02
    assert new.train()["learners"].keys() >= {"p0", "p1"}
    fewer = migrate(path, policies={"p1"}, policy_mapping_fn=lambda *_, **__: "p1")
    assert list(learner_of(fewer).module.keys()) == ["p1"]


@pytest.mark.slow
@pytest.mark.parametrize("name", ["DQN", "SAC"])
def test_several_policies_with_a_buffer(name, saved, migrate):
    _, path = saved(tiny(name, "old", "multi"))
    new = migrate(path)
    before = steps_of(new)
    new.train()
    assert min(steps_of(new)) > max(before)


def test_schedules_of_agent_steps_and_the_mapping_for_evaluation_go_on(saved, migrate):
    config = brief("PPO", "old", "multi", "schedules", "eval")
    config.evaluation(evaluation_config={"policy_mapping_fn": lambda agent, episode, worker: "p0"})
    old, path = saved(config, 4)
    new = migrate(path)
    lr = learner_of(new).get_optimizer("p0").param_groups[0]["lr"]
    assert float(lr) == pytest.approx(old.get_policy("p0").cur_lr) and "by 0.5" in new.said
    assert new.evaluation_config.policy_mapping_fn("right", None) == "p0"


class OneSpaceForAll(TwoCartPoles):
    def __init__(self, config=None):
        super().__init__()
        self.observation_space = self.observation_spaces["left"]
        self.action_space = self.action_spaces["left"]
        self.observation_spaces = self.action_spaces = None
        self.agents = self.possible_agents = []


def test_an_env_that_states_one_agents_spaces(saved, migrate, tmp_path):
    new = migrate(saved(brief("PPO", "old", "multi", "filter", env=OneSpaceForAll))[1])
    assert new.train()["learners"].keys() >= {"p0", "p1"} and rc.verify(new).ok
    new.save(str(tmp_path / "new"))
    assert rc.evaluate(tmp_path / "new", episodes=1, trusted=True).mean > 0


def test_an_offline_run_moves_without_its_files(saved, migrate, tmp_path):
    _, path = saved(with_data(tiny("BC", "old"), tmp_path / "data"), 1)
    shutil.rmtree(tmp_path / "data")
    with pytest.raises(UsageError, match=r"no JSON files.*`input_=None`"):
        migrate(path)
    assert_acts_alike(path, migrate(path, input_=None))


def test_a_random_opponent_stays_random_and_untrained(saved, migrate):
    policies = {"p0": PolicySpec(), "p1": PolicySpec(RandomPolicy)}
    config = brief("PPO", "old", "multi").multi_agent(policies=policies, policies_to_train=["p0"])
    new = migrate(saved(config)[1])
    assert type(new.get_module("p1")).__name__ == "RandomRLModule"
    assert new.config.policies_to_train == ["p0"] and "p0" in new.train()["learners"]


def test_the_default_policy_of_several_agents_gets_a_name(saved, migrate):
    new = migrate(
        saved(brief("PPO", "old", "filter", env=TwoCartPoles, disable_env_checking=True))[1]
    )
    assert "shared_policy" in new.train()["learners"] and "shared_policy" in new.said


@pytest.mark.slow
def test_remote_learners_and_runners_get_it_and_the_filter_holds(saved, migrate):
    old, path = saved(tiny("PPO", "old", "filter", env="MountainCar-v0"), 4)
    new = migrate(path, num_env_runners=1, num_learners=1)
    mean = old.env_runner.filters["default_policy"].running_stats.mean
    for _ in range(3):
        new.train()
    moved = new.env_runner._env_to_module.connectors[0]._filters[None].running_stats.mean
    assert mean[0] < -0.4 and moved[0] == pytest.approx(mean[0], abs=0.06)


@pytest.mark.slow
def test_a_solved_cartpole_keeps_its_return(build, migrate, tmp_path):
    sizes = {"train_batch_size": 2000, "minibatch_size": 250, "num_epochs": 8, "lr": 2e-3}
    sizes |= {"num_envs_per_env_runner": 4, "metrics_num_episodes_for_smoothing": 4}
    old = build(tiny("PPO", "old", "filter", model={"fcnet_hiddens": [32]}, **sizes))
    assert any(old.train()["env_runners"]["episode_return_mean"] >= 490 for _ in range(60))
    old.save(str(tmp_path / "old"))
    new = migrate(tmp_path / "old")
    returns = [new.train()["env_runners"]["episode_return_mean"] for _ in range(3)]
    assert min(returns) > 400


class OldCallback(RLlibCallback):
    def on_episode_end(self, *, worker, base_env, **kwargs):
        pass


def test_what_would_be_left_behind_needs_an_override(saved, migrate):
    config = brief("PPO", "old", exploration_config={"type": "Random"}).callbacks(OldCallback)
    _, path = saved(config, 0)
    with pytest.raises(
        UsageError, match=r"(?s)Random.*exploration_config=.*OldCallback.*callbacks="
    ):
        migrate(path)
    given = {"callbacks": None, "exploration_config": {"type": "StochasticSampling"}}
    assert migrate(path, trusted=False, **given).train()["training_iteration"] == 1


@pytest.mark.parametrize(("name", "clip"), [("PPO", 0.01), ("SAC", True)])
def test_it_learns_from_clipped_rewards_and_reports_the_real_ones(name, clip, saved, migrate):
    _, path = saved(brief(name, "old", "box", clip_rewards=clip), 0)
    new = migrate(path)
    new.train()
    learner, episodes = learner_of(new), new.env_runner.sample(num_timesteps=8)
    batch = learner._learner_connector(
        rl_module=learner.module, batch={}, episodes=episodes, shared_data={}, metrics=None
    )
    assert batch["default_policy"]["rewards"][:8].tolist() == pytest.approx([-clip] * 8)
    assert len(set(episodes[0].get_rewards()[:8].tolist())) == 8
    if name == "SAC":
        with pytest.raises(UsageError, match=r"n_step.*`clip_rewards=False`"):
            migrate(path, n_step=3)


class Normalized(gym.wrappers.NormalizeObservation):
    def __init__(self, config):
        super().__init__(gym.make("MountainCar-v0"))
        self.level = config["level"]


@pytest.mark.parametrize("trusted", [True, False])
def test_a_wrappers_statistics_and_a_level_go_on(trusted, build, migrate, tmp_path):
    old = build(brief("PPO", "old").environment(Normalized, env_config={"level": 1}), 2)
    old.env_runner.env.level = 2
    old.save(str(tmp_path))
    new = migrate(tmp_path, trusted=trusted, env=Normalized)
    [env] = [e for e in layers(new.env_runner.env.unwrapped.envs[0]) if isinstance(e, Normalized)]
    assert env.level == 2
    assert env.obs_rms.count == old.env_runner.env.obs_rms.count > 32
    assert np.array_equal(env.obs_rms.mean, old.env_runner.env.obs_rms.mean)


class OwnNet(FullyConnectedNetwork):
    pass


@pytest.mark.parametrize(
    ("config", "named"),
    [
        (lambda: brief("PPO", "old", model={"custom_model": OwnNet}), "a custom ModelV2"),
        (lambda: brief("PPO", "old", model={"use_attention": True}), "an attention net"),
        (lambda: brief("PPO", "old", "lstm", model={"lstm_use_prev_reward": True}), "previous"),
        (lambda: brief("PPO", "old", model={"fcnet_hiddens": []}), "no hidden layer"),
        (lambda: brief("PPO", "old", "multi", "shared", "filter"), "one observation filter for"),
        (lambda: tiny("DQN", "old", noisy=True), "noisy layers"),
        (lambda: tiny("DQN", "old", num_atoms=3), "also distributional"),
    ],
)
def test_what_has_no_counterpart_is_named(config, named, saved, migrate):
    _, path = saved(config(), 1 if "filter" in named else 0)
    with pytest.raises(rc.CheckpointError, match=f"{named}.*warm_start"):
        migrate(path)


def test_the_proof_stops_a_wrong_migration(saved, migrate, monkeypatch):
    _, path = saved(brief("PPO", "old"))
    monkeypatch.setitem(models._ACTIVATIONS, "Tanh", "relu")
    with pytest.raises(rc.CheckpointError, match=r"does not act like the old one.* at step 0"):
        migrate(path)


def test_without_an_env_it_has_the_saved_spaces(saved, migrate):
    _, path = saved(brief("PPO", "old", "dict", "filter"))
    new = migrate(path, env=None)
    assert "32 steps of random observations" in new.said
    assert_acts_alike(path, new)


def test_a_new_stack_checkpoint_stays(saved):
    _, path = saved(brief("PPO", "new"), 1)
    algorithm = rc.load_algorithm(path, api_stack="new")
    algorithm.stop()
    assert algorithm.iteration == 1
    for stack, message in [("old", "cannot move to the old one"), ("newer", "must be 'new'")]:
        with pytest.raises(rc.CheckpointError, match=message):
            rc.load_algorithm(path, api_stack=stack)


def test_the_command_writes_a_checkpoint_that_stock_rllib_opens(saved, tmp_path):
    _, path = saved(brief("PPO", "old", "filter"), stock=True)
    code, output = run("migrate", path, tmp_path / "new", "--set", "lr=1e-2")
    assert code == 0 and "largest difference" in output
    rc.export(tmp_path / "new", tmp_path / "plain")
    stock = Algorithm.from_checkpoint(str(tmp_path / "plain"))
    assert not isinstance(stock, rc.AlgorithmMixin) and stock.config.lr == 0.01
    assert_acts_alike(path, stock)
    stock.stop()
    for arguments, message in [
        ((path, tmp_path / "new"), "exists"),
        ((tmp_path / "new", tmp_path / "again"), "already"),
        ((path, tmp_path / "again", "--set", "lr"), "KEY=VALUE"),
    ]:
        code, output = run("migrate", *arguments)
        assert code == 2 and message in output
    assert not (tmp_path / "again").exists()


def test_the_command_runs_the_checkpoints_code_only_if_trusted(saved, tmp_path):
    _, path = saved(brief("PPO", "old", "multi"), 1)
    code, output = run("migrate", path, tmp_path / "new")
    assert code and "--trusted" in output and not (tmp_path / "new").exists()
    assert run("migrate", path, tmp_path / "new", "--trusted")[0] == 0
    assert rc.verify(tmp_path / "new").ok
