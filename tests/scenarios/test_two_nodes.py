"""Learners that cannot see the driver's disk, and a runner that dies."""

import os
import sys

import pytest
import ray
from ray.cluster_utils import Cluster
from ray.rllib.algorithms.ppo.torch.ppo_torch_learner import PPOTorchLearner

import rllib_ckpt as rc
from tests.configs import runner_weights, same, tiny, weights_of

pytestmark = pytest.mark.slow


def hide(name):
    def no_shared_disk(event, args):
        if event in ("open", "os.mkdir", "os.listdir") and name in str(args[0]):
            raise FileNotFoundError(args[0])

    sys.addaudithook(no_shared_disk)


class FarLearner(PPOTorchLearner):
    broken = False

    def build(self):
        super().build()
        if hidden := os.environ.get("RLLIB_CKPT_UNSEEN"):
            hide(hidden)

    def get_state(self, components=None, **kwargs):
        if self.broken and components is None:
            raise OSError("the Learner's own trouble")
        return super().get_state(components, **kwargs)


def test_a_learner_with_the_drivers_node_id_and_a_disk_of_its_own(build, tmp_path):
    """As under Ray Client, whose driver reports the head node's id."""
    algorithm = build(tiny(num_learners=1), 1)
    algorithm.learner_group.foreach_learner(lambda _: hide("only_on_the_client"))
    algorithm.save(path := tmp_path / "only_on_the_client")
    saved = weights_of(algorithm)
    algorithm.train()
    algorithm.restore(path)
    assert same(weights_of(algorithm), saved) and rc.verify(path).ok


@pytest.fixture
def two_nodes(monkeypatch, start_cluster):
    ray.shutdown()
    nodes = Cluster(True, head_node_args={"num_cpus": 0, "include_dashboard": False})
    with monkeypatch.context() as patch:
        patch.setenv("RLLIB_CKPT_UNSEEN", "only_on_the_head")
        nodes.add_node(num_cpus=4)
    ray.init(nodes.address, log_to_driver=False)
    yield
    ray.shutdown()
    nodes.shutdown()
    start_cluster()  # for the tests that follow in this process


def test_two_learners_on_another_node(two_nodes, tmp_path):
    def on_learners(function):
        return [result.get() for result in algorithm.learner_group.foreach_learner(function)]

    path = tmp_path / "only_on_the_head"
    config = tiny("PPO", "new", "filter", num_env_runners=2).training(learner_class=FarLearner)
    algorithm = rc.enable(config.learners(num_learners=2), verify_every=1).build_algo()
    try:
        assert all(on_learners(lambda _: os.environ.get("RLLIB_CKPT_UNSEEN")))
        algorithm.train()
        algorithm.save(path)
        saved = weights_of(algorithm)

        ray.kill(algorithm.env_runner_group._worker_manager.actors()[1], no_restart=False)
        algorithm.save(path / ".." / "while_down")
        assert algorithm.train()["checkpoint_check"]["ok"]
        algorithm.restore(path)
        name = "pi.net.mlp.0.weight"
        each = on_learners(lambda it: it.module["default_policy"].unwrapped().state_dict()[name])
        assert all(w.equal(saved[f"default_policy/{name}"]) for w in each) and len(each) == 2
        algorithm.restore_env_runners(algorithm.env_runner_group)
        for acting in algorithm.env_runner_group.foreach_env_runner(runner_weights):
            assert same(acting, {key: saved[key] for key in acting})

        on_learners(lambda learner: setattr(learner, "broken", True))
        for call in (algorithm.save, algorithm.restore):
            with pytest.raises(rc.CheckpointError, match=r"Learner 0: .*own trouble"):
                call(path)
        assert rc.verify(path).ok
    finally:
        algorithm.stop()
