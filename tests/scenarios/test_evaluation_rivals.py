"""A league's members that the evaluation runners do not share with the Learner."""

import pytest
from ray.rllib.core.rl_module.rl_module import RLModuleSpec

import rllib_ckpt as rc
from tests.configs import STACKS, runner_weights, same, tiny


def against_rival(agent, *args, **kwargs):
    return {"left": "p0", "right": "rival"}[agent]


def add_rival(algorithm, **where):
    if algorithm.learner_group is None:
        where.pop("add_to_learners", None)
        algorithm.add_policy("rival", type(algorithm.get_policy("p0")), **where)
    else:
        algorithm.add_module("rival", RLModuleSpec.from_module(algorithm.get_module("p0")), **where)


@pytest.mark.parametrize("stack", STACKS)
@pytest.mark.parametrize(
    "where",
    [
        {"add_to_eval_env_runners": False},
        {"add_to_learners": False, "add_to_env_runners": False},
        {"add_to_learners": False},
    ],
    ids=["not in evaluation", "in evaluation alone", "on all runners"],
)
def test_evaluation_gets_back_the_members_that_it_had(build, said, stack, where, tmp_path):
    saved = build(tiny("PPO", stack, "multi", "eval"), 1, exact_resume=True)
    add_rival(saved, **where)
    saved.train()
    saved.save(tmp_path)
    assert rc.verify(saved).ok
    (fresh := build(tiny("PPO", stack, "multi", "eval"), exact_resume=True)).restore(tmp_path)
    expected, found = (runner_weights(each.eval_env_runner) for each in (saved, fresh))
    assert found.keys() == expected.keys() and same(found, expected)
    assert not said()
    fresh.train()


@pytest.mark.parametrize("stack", STACKS)
def test_a_changed_evaluation_may_play_any_member(build, stack, tmp_path):
    add_rival(saved := build(tiny("PPO", stack, "multi", "eval"), 1), add_to_eval_env_runners=False)
    saved.save(tmp_path)
    config = tiny("PPO", stack, "multi", "eval")
    config.evaluation(evaluation_config={"policy_mapping_fn": against_rival})
    (fresh := build(config)).restore(tmp_path)
    assert any(key.startswith("rival/") for key in runner_weights(fresh.eval_env_runner))
