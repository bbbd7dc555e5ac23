"""A check during training leaves out the frozen modules that it has passed, until they change."""

import threading

import pytest
import torch
from ray.rllib.algorithms.ppo.ppo_torch_policy import PPOTorchPolicy
from ray.rllib.algorithms.ppo.torch.ppo_torch_learner import PPOTorchLearner
from ray.rllib.core.rl_module.rl_module import RLModuleSpec
from ray.rllib.policy.policy import PolicySpec

import rllib_ckpt as rc
from rllib_ckpt.rllib import save
from rllib_ckpt.rllib.ray_internals.versions import RAY
from rllib_ckpt.rllib.stacks import stack_of
from rllib_ckpt.verification.check import check
from tests.configs import STACKS, brief, learner_of, same, weights_of
from tests.verification.verdicts import assert_passed

IDLE = ("p2", "p3", "p4")  # p0 trains, and p1 plays against it


def league(stack, name="PPO", **settings):
    config = brief(name, stack, "multi", **settings)
    return config.multi_agent(policies=["p0", "p1", *IDLE], policies_to_train=["p0"])


def periodic(algorithm):
    return check(algorithm, with_buffers=False)


def left_out(algorithm):
    assert_passed(report := periodic(algorithm))
    return report.unchanged


def holder_of(algorithm):
    return algorithm.env_runner if algorithm.learner_group is None else learner_of(algorithm)


def network_of(algorithm, name):
    if algorithm.learner_group is None:
        return algorithm.get_policy(name).model
    return learner_of(algorithm).module[name]


def optimizer_of(algorithm, name):
    if algorithm.learner_group is None:
        return algorithm.get_policy(name)._optimizers[0]
    return learner_of(algorithm).get_optimizer(name)


def add(algorithm, name):
    if algorithm.learner_group is None:
        algorithm.add_policy(name, type(algorithm.get_policy("p0")), policies_to_train=["p0"])
    else:
        algorithm.add_module(name, RLModuleSpec.from_module(algorithm.get_module("p0")))
        network_of(algorithm, name).is_stateful()  # which it remembers, and so is one more change


@pytest.mark.ray_version
@pytest.mark.parametrize("stack", STACKS)
def test_the_opponent_and_the_update_are_still_tried(build, stack, tmp_path):
    algorithm = build(league(stack), verify_every=1)
    assert [algorithm.train()["checkpoint_check"]["unchanged"] for _ in range(3)] == [0, 3, 3]
    report = periodic(algorithm)
    assert report.unchanged == IDLE and report.checked == ["state", "forward", "update"]
    assert "not compared again, as frozen and unchanged since a check: p2, p3, p4" in str(report)
    algorithm.save(tmp_path)
    for whole in (rc.verify(algorithm), check(algorithm, False, saved=str(tmp_path))):
        assert_passed(whole)
        assert whole.unchanged == ()
    swap_activation(network_of(algorithm, "p1"))
    assert "forward/networks/p1" in str([each.path for each in periodic(algorithm).differences])


@pytest.mark.parametrize("stack", STACKS)
def test_a_module_is_compared_again_after_any_change(build, stack, tmp_path):
    algorithm = build(league(stack), 1)
    assert left_out(algorithm) == () and left_out(algorithm) == IDLE

    def edit_unseen_by_torch():
        list(network_of(algorithm, "p3").parameters())[-1].detach().numpy()[0] += 1

    def edit_optimizer():
        optimizer_of(algorithm, "p3").param_groups[0]["lr"] *= 2

    def stop_gradients():
        network_of(algorithm, "p3").requires_grad_(False)

    def restore_it_alone():
        folder = "learner_group/learner/rl_module" if stack == "new" else "policies"
        algorithm.save(tmp_path)
        algorithm.restore_from_path(tmp_path, component=f"{folder}/p3")

    def replace_with_its_equal():
        weights = network_of(algorithm, "p3").state_dict()
        (algorithm.remove_module if stack == "new" else algorithm.remove_policy)("p3")
        add(algorithm, "p3")
        network_of(algorithm, "p3").load_state_dict(weights)

    changes = edit_unseen_by_torch, edit_optimizer, stop_gradients, restore_it_alone
    for change in (*changes, replace_with_its_equal):
        change()
        assert "p3" not in left_out(algorithm), change
        assert left_out(algorithm) == IDLE, change
    add(algorithm, "p5")
    assert "p5" not in left_out(algorithm) and left_out(algorithm) == (*IDLE, "p5")
    algorithm.save(tmp_path)
    algorithm.restore(tmp_path)
    assert left_out(algorithm) == ()


@pytest.mark.parametrize("stack", STACKS)
def test_a_module_that_trains_again_is_compared_again(build, stack):
    algorithm = build(league(stack), 1)
    periodic(algorithm)
    if stack == "new":
        for holder in (algorithm, algorithm.env_runner, learner_of(algorithm)):
            holder.config["policies_to_train"] = ["p0", "p3"]
    else:
        algorithm.env_runner.set_is_policy_to_train(["p0", "p3"])
    assert left_out(algorithm) == left_out(algorithm) == ("p2", "p4")


def swap_activation(network):
    parent = next(m for m in network.modules() if torch.nn.Tanh in map(type, m.children()))
    parent[1] = torch.nn.ReLU()


def spoil_weight(network):
    list(network.parameters())[-1].detach().numpy()[0] = float("nan")


def add_buffer(network):
    network.register_buffer("scale", torch.ones(1))


@pytest.mark.parametrize("fault", [swap_activation, spoil_weight, add_buffer])
@pytest.mark.parametrize("stack", STACKS)
def test_a_fault_in_a_module_that_was_left_out_is_found(build, stack, fault):
    algorithm = build(league(stack), 1)
    periodic(algorithm)
    assert left_out(algorithm) == IDLE
    fault(network_of(algorithm, "p3"))
    for report in (periodic(algorithm), periodic(algorithm)):
        assert not report.ok and report.unchanged == () and "p3" in str(report)


def test_a_change_on_the_runner_alone_counts(build):
    algorithm = build(league("new"), 1)
    periodic(algorithm)
    next(algorithm.env_runner.module["p3"].parameters()).detach().numpy()[0] += 1
    assert left_out(algorithm) == ("p2", "p4")


class Distilling(PPOTorchLearner):
    def compute_loss_for_module(self, *, batch, fwd_out, **kwargs):
        teacher = getattr(self, "teacher", self.module["p2"]).forward_train(batch)
        gap = (teacher["action_dist_inputs"].detach() - fwd_out["action_dist_inputs"]).square()
        return super().compute_loss_for_module(batch=batch, fwd_out=fwd_out, **kwargs) + gap.mean()


def test_a_module_that_the_users_code_reads_or_refers_to_stays_in(build):
    algorithm = build(league("new").training(learner_class=Distilling), 1)
    periodic(algorithm)
    assert left_out(algorithm) == ("p3", "p4")
    learner_of(algorithm).teacher = network_of(algorithm, "p3")  # which no checkpoint holds
    assert not rc.verify(algorithm).ok
    del learner_of(algorithm).teacher
    periodic(algorithm)
    assert left_out(algorithm) == ("p3", "p4")
    learner_of(algorithm).teacher = network_of(algorithm, "p3")
    assert not periodic(algorithm).ok


class OwnState(PPOTorchPolicy):
    def get_state(self):
        return super().get_state()


def test_a_policy_that_saves_itself_stays_in(build):
    specs = {name: PolicySpec() for name in ("p0", "p1", *IDLE)} | {"p3": PolicySpec(OwnState)}
    algorithm = build(league("old").multi_agent(policies=specs), 1)
    periodic(algorithm)
    assert left_out(algorithm) == ("p2", "p4")


@pytest.mark.ray_version
def test_stashed_policies_stay_stashed(build):
    algorithm = build(league("old").multi_agent(policy_map_capacity=3), 1)
    periodic(algorithm)
    policies = algorithm.env_runner.policy_map
    before = list(policies._deque), dict(policies.cache), dict(policies._policy_state_refs)
    assert left_out(algorithm) == IDLE
    assert (list(policies._deque), policies.cache, policies._policy_state_refs) == before
    algorithm.train()


@pytest.mark.parametrize("stack", STACKS)
def test_a_save_during_a_check_has_what_that_leaves_out(build, stack, tmp_path, monkeypatch):
    algorithm, write, seen = build(league(stack), 1), save._write, []
    periodic(algorithm)

    def interrupted(*args):
        monkeypatch.setattr(save, "_write", write)
        seen.append(len(stack_of(algorithm).members(holder_of(algorithm))))
        algorithm.save(tmp_path / "handler")
        (thread := threading.Thread(target=algorithm.save, args=[tmp_path / "thread"])).start()
        thread.join()
        write(*args)

    monkeypatch.setattr(save, "_write", interrupted)
    assert left_out(algorithm) == IDLE and seen == [5]
    for name in ("handler", "thread"):
        (restored := build(league(stack, seed=2))).restore(tmp_path / name)
        assert same(weights_of(restored), weights_of(algorithm))
        assert "probe of p3" in rc.verify(tmp_path / name).checked


def by_turns(agent, episode, *args, **kwargs):
    return "p0" if agent == "left" else f"p{torch.randint(1, 5, ()).item()}"


@pytest.mark.parametrize("remote", [0, pytest.param(1, marks=pytest.mark.slow)])
@pytest.mark.parametrize("stack", STACKS)
def test_leaving_out_changes_nothing_in_the_run(build, stack, remote, said):
    config = league(stack, num_env_runners=remote, num_learners=remote if stack == "new" else 0)
    config.multi_agent(policy_mapping_fn=by_turns).evaluation(evaluation_interval=9)
    weights = []
    for every in (0, 1):
        algorithm = build(config, exact_resume=True, verify_every=every)
        results = [algorithm.train() for _ in range(4)]
        weights.append(weights_of(algorithm))
    checks = [result["checkpoint_check"] for result in results]
    assert all(each["complete"] for each in checks) and any(each["unchanged"] for each in checks)
    assert checks[-1]["unchanged"] or RAY < (2, 61)  # with Ray 2.49, only an earlier check does
    assert same(*weights) and said() == []
    assert_passed(rc.verify(algorithm))


@pytest.mark.slow
@pytest.mark.parametrize("name", ["DQN", "SAC", "APPO"])
@pytest.mark.parametrize("stack", STACKS)
def test_other_algorithms(build, stack, name):
    config = league(stack, name)
    algorithm = build(config, 2, verify_every=1)
    periodic(algorithm)
    assert set(left_out(algorithm)) >= set(IDLE)
