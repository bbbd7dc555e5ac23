import functools
import os
from pathlib import Path

import pytest
from ray.rllib.algorithms.algorithm import Algorithm
from ray.rllib.algorithms.ppo import PPO
from ray.rllib.algorithms.ppo.ppo_torch_policy import PPOTorchPolicy
from ray.rllib.algorithms.ppo.torch.ppo_torch_learner import PPOTorchLearner
from ray.rllib.callbacks.callbacks import RLlibCallback
from ray.rllib.policy.policy import PolicySpec

import rllib_ckpt as rc
from tests.configs import STACKS, brief, learner_of, same, weights_of

pytestmark = pytest.mark.ray_version


class MyLearner(PPOTorchLearner):
    pass


class MyPolicy(PPOTorchPolicy):
    pass


class MyPPO(PPO):
    note = "fresh"

    @classmethod
    def get_default_policy_class(cls, config):
        return MyPolicy

    def save_checkpoint(self, checkpoint_dir):
        super().save_checkpoint(checkpoint_dir)
        with open(f"{checkpoint_dir}/note.txt", "w") as file:
            file.write(self.note)
        os.mkdir(f"{checkpoint_dir}/export")
        for name in ("metadata.json", "table.msgpack"):  # named like RLlib's own
            Path(checkpoint_dir, "export", name).write_text("{}")

    def load_checkpoint(self, checkpoint_dir):
        super().load_checkpoint(checkpoint_dir)
        with open(f"{checkpoint_dir}/note.txt") as file:
            self.note = file.read()


@pytest.mark.parametrize("stack", STACKS)
def test_the_users_classes_stay(build, stack, tmp_path):
    results, loads = [], []

    class Mine(RLlibCallback):  # local, so that checkpoints hold it by value
        def on_train_result(self, *, result, **kwargs):
            results.append("checkpoint_check" in result)

        def on_checkpoint_loaded(self, **kwargs):
            loads.append(True)

    config = brief("PPO", stack).training(learner_class=MyLearner).callbacks(Mine)
    config.algo_class = MyPPO
    algorithm = build(config, 3, verify_every=3)
    assert results == [True, False, True] and loads == []
    assert isinstance(algorithm, MyPPO) and isinstance(algorithm, rc.PPO)
    kinds = (MyLearner, rc.LearnerMixin) if stack == "new" else (MyPolicy, rc.PolicyMixin)
    assert all(isinstance(learner_of(algorithm), kind) for kind in kinds)
    algorithm.note = "kept"
    algorithm.save(tmp_path)
    algorithm.note = "lost"
    algorithm.restore(tmp_path)
    assert algorithm.note == "kept" and loads == [True]
    (tmp_path / "note.txt").write_text("edit")
    with pytest.raises(rc.CheckpointError, match=r"note\.txt"):
        algorithm.restore(tmp_path)


def test_a_second_call_only_updates_the_options():
    config = rc.enable(brief(), verify_every=3, exact_resume=True)
    classes = config.algo_class, config.learner_class, config.callbacks_class
    assert rc.enable(config, on_mismatch="warn") is config
    assert (config.algo_class, config.learner_class, config.callbacks_class) == classes
    options = config.rllib_ckpt
    assert (options["verify_every"], options["on_mismatch"]) == (3, "warn")
    assert options["exact_resume"]


@pytest.mark.parametrize("stack", STACKS)
def test_later_changes_to_the_config_do_not_drop_the_check(build, stack):
    config = rc.enable(brief("PPO", stack)).callbacks(functools.partial(RLlibCallback))
    config.training(learner_class=MyLearner)
    config.multi_agent(policies={"default_policy": PolicySpec(MyPolicy)})
    algorithm = build(config, stock=True)
    assert algorithm.train()["checkpoint_check"]["ok"]
    assert isinstance(learner_of(algorithm), rc.LearnerMixin | rc.PolicyMixin)


@pytest.mark.parametrize("stack", STACKS)
@pytest.mark.parametrize("name", ["PPO", "DQN"])
def test_subclassing(cluster, name, stack, tmp_path):
    class Mine(getattr(rc, name)):
        checkpoint_attributes = ("rounds",)
        rounds = 0

        def training_step(self):
            self.rounds += 1
            return super().training_step()

    algorithm = Mine(brief(name, stack))
    algorithm.train()
    algorithm.save(tmp_path)
    for cls in (Algorithm, Mine):
        restored = cls.from_checkpoint(str(tmp_path))
        assert type(restored) is Mine and restored.rounds == algorithm.rounds > 0
        assert same(weights_of(restored), weights_of(algorithm))
        restored.stop()
    algorithm.stop()


@pytest.mark.parametrize(
    "config, options, message",
    [
        (brief("PPO", "old").framework("tf2"), {}, "TensorFlow"),
        (brief().experimental(_use_msgpack_checkpoints=True), {}, "msgpack"),
        (brief(), {"on_mismatch": "ignore"}, "on_mismatch"),
        (brief(), {"verify_every": -1}, "verify_every"),
        ({"lr": 1}, {}, "AlgorithmConfig"),
    ],
)
def test_refusals(config, options, message):
    with pytest.raises(rc.CheckpointError, match=message):
        rc.enable(config, **options)


def test_the_mixin_never_hides_the_users_saving():
    with pytest.raises(rc.CheckpointError, match=r"MyPPO\.save_checkpoint"):
        type("Hidden", (rc.AlgorithmMixin, MyPPO), {})


def test_a_missing_seam_is_a_clear_error(build):
    algorithm = build(brief())
    del learner_of(algorithm).curr_kl_coeffs_per_module  # as if a later Ray had renamed it
    with pytest.raises(rc.CheckpointError, match=r"curr_kl_coeffs_per_module.* in Ray"):
        algorithm.get_state()
