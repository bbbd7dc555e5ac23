"""RLlib as people customize it, mostly with the classes of its own examples."""

import gymnasium as gym
import numpy as np
import pytest
import torch
from ray.rllib.algorithms.algorithm import Algorithm
from ray.rllib.algorithms.ppo.torch.default_ppo_torch_rl_module import DefaultPPOTorchRLModule
from ray.rllib.callbacks.callbacks import RLlibCallback
from ray.rllib.core.rl_module.multi_rl_module import MultiRLModuleSpec
from ray.rllib.core.rl_module.rl_module import RLModuleSpec
from ray.rllib.examples._old_api_stack.policy.random_policy import RandomPolicy
from ray.rllib.examples.envs.classes.action_mask_env import ActionMaskEnv
from ray.rllib.examples.learners.classes import separate_vf_lr_and_optimizer_learner as two_rates
from ray.rllib.examples.rl_modules.classes.action_masking_rlm import ActionMaskingTorchRLModule
from ray.rllib.examples.rl_modules.classes.random_rlm import RandomRLModule
from ray.rllib.policy.policy import PolicySpec

import rllib_ckpt as rc
from rllib_ckpt.testing import assert_resumes_exactly
from tests.configs import same, tiny, weights_of


def action_masking():
    spaces = {"action_space": gym.spaces.Discrete(40), "observation_space": gym.spaces.Box(0, 1)}
    config = tiny().environment(ActionMaskEnv, env_config=spaces)
    return config.rl_module(rl_module_spec=RLModuleSpec(ActionMaskingTorchRLModule))


def two_optimizers():
    cls = two_rates.PPOTorchLearnerWithSeparateVfOptimizer
    config = tiny().training(learner_class=cls, learner_config_dict={"lr_vf": 0.02})
    return config.rl_module(model_config={"fcnet_hiddens": [8], "vf_share_layers": False})


def random_module():
    specs = {"p0": RLModuleSpec(), "p1": RLModuleSpec(RandomRLModule)}
    config = tiny("PPO", "new", "multi").multi_agent(policies_to_train=["p0"])
    return config.rl_module(rl_module_spec=MultiRLModuleSpec(rl_module_specs=specs))


def random_policy():
    policies = {"p0": PolicySpec(), "p1": PolicySpec(RandomPolicy)}
    return tiny("PPO", "old", "multi").multi_agent(policies=policies, policies_to_train=["p0"])


class League(RLlibCallback):
    """Each iteration adds a frozen copy of the learner, as an opponent."""

    checkpoint_attributes = ("size",)
    size = 0

    def on_train_result(self, *, algorithm, **kwargs):
        self.size = size = self.size + 1

        def mapping(agent, *args, **kwargs):
            return "p0" if agent == "left" else f"v{np.random.randint(1, size + 1)}"

        if algorithm.learner_group is None:
            main = algorithm.get_policy("p0")
            added = algorithm.add_policy(f"v{size}", type(main), policy_mapping_fn=mapping)
            added.set_state(main.get_state())
            return
        spec = RLModuleSpec.from_module(algorithm.get_module("p0"))
        algorithm.add_module(f"v{size}", spec, new_agent_to_module_mapping_fn=mapping)
        weights = {f"v{size}": algorithm.learner_group.get_weights(["p0"])["p0"]}
        algorithm.set_state({"learner_group": {"learner": {"rl_module": weights}}})


def league(stack="new"):
    return tiny("PPO", stack, "multi").multi_agent(policies_to_train=["p0"]).callbacks(League)


class Curriculum(RLlibCallback):
    """RLlib's recipe: rewrite the runners' `env_config`, and make their envs anew."""

    def on_train_result(self, *, algorithm, **kwargs):
        def advance(runner):
            runner.config.environment(env_config={"max_episode_steps": 5 + algorithm.iteration})
            runner.make_env()

        algorithm.env_runner_group.foreach_env_runner(advance)


class CompiledHead(DefaultPPOTorchRLModule):
    def setup(self):
        super().setup()
        self.pi = torch.compile(self.pi, backend="eager")


def compiled():
    backends = {f"torch_compile_{who}_dynamo_backend": "eager" for who in ("learner", "worker")}
    config = tiny().framework(torch_compile_learner=True, torch_compile_worker=True, **backends)
    return config.rl_module(rl_module_spec=RLModuleSpec(CompiledHead))


@pytest.mark.parametrize(
    "make",
    [
        *(action_masking, two_optimizers, random_module, random_policy, league),
        pytest.param(lambda: league("old"), id="old_league"),
        pytest.param(lambda: tiny().callbacks(Curriculum), id="curriculum"),
        pytest.param(compiled, marks=pytest.mark.slow),
    ],
)
def test_it_checks_green_comes_back_and_resumes_exactly(build, make, tmp_path):
    (saved := build(config := make(), 2, verify_every=1, exact_resume=True)).save(tmp_path)
    rebuilt = Algorithm.from_checkpoint(str(tmp_path))
    assert same(weights_of(rebuilt), weights_of(saved)) and rc.verify(tmp_path, trusted=True).ok
    rebuilt.stop()
    assert_resumes_exactly(config)


def test_a_curriculums_env_comes_back_unless_the_user_changed_it(build, tmp_path):
    def limit(algorithm):
        return algorithm.env_runner.env.unwrapped.envs[0].spec.max_episode_steps

    (saved := build(tiny().callbacks(Curriculum))).save(tmp_path / "start")
    saved.train()
    saved.save(tmp_path / "later")
    (fresh := build(tiny().callbacks(Curriculum))).restore(tmp_path / "later")
    saved.restore(tmp_path / "start")
    (changed := build(tiny(env_config={"max_episode_steps": 9}))).restore(tmp_path / "later")
    assert [limit(each) for each in (fresh, saved, changed)] == [6, 500, 9]


@pytest.mark.ray_version
def test_looking_evicts_no_policy_that_is_in_use(build, tmp_path):
    algorithm = build(league("old").multi_agent(policy_map_capacity=3), 3, verify_every=1)
    in_use = dict(algorithm.env_runner.policy_map.cache)
    algorithm.save(tmp_path)
    algorithm.restore(tmp_path)
    assert rc.verify(algorithm).ok and algorithm.env_runner.policy_map.cache == in_use
    assert len(in_use) == 3 < len(algorithm.env_runner.policy_map)


class LayerInAList(DefaultPPOTorchRLModule):
    def setup(self):
        super().setup()
        self.extra = [torch.nn.Linear(4, 4)]  # which `state_dict` does not see

    def _forward(self, batch, **kwargs):
        return super()._forward({**batch, "obs": self.extra[0](batch["obs"])}, **kwargs)


def test_a_layer_that_torch_does_not_know_of_is_named(build):
    config = tiny(seed=None).rl_module(rl_module_spec=RLModuleSpec(LayerInAList))
    assert "default_policy/extra/0" in rc.verify(build(config, 1)).differences[0].path


def test_one_module_restored_while_the_algorithm_is_built(build, tmp_path):
    (saved := build(tiny("PPO", "new", "multi"), 1)).save(tmp_path)

    def load(*, algorithm, **kwargs):
        algorithm.restore_from_path(tmp_path, component="learner_group/learner/rl_module/p0")

    found = weights_of(build(tiny("PPO", "new", "multi").callbacks(on_algorithm_init=load)))
    assert {k[:2] for k, v in weights_of(saved).items() if not v.equal(found[k])} == {"p1"}
