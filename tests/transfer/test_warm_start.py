"""Weights from anywhere into a new run."""

import ast
import re

import numpy as np
import pytest
import safetensors.torch
import torch
from ray import cloudpickle
from ray.rllib.connectors.env_to_module import FlattenObservations

import rllib_ckpt as rc
from rllib_ckpt.rllib.stacks import stack_of
from tests.configs import (
    STACKS,
    brief,
    learner_of,
    optimizer_of,
    runner_weights,
    same,
    tiny,
    weights_of,
    with_data,
)
from tests.transfer import reuse_envs as envs


def plain(name="PPO", stack="new", *features, model=None, **settings):
    config = brief(name, stack, *features, **settings)
    if stack == "new":
        config.rl_module(
            model_config=config.model_config | {"head_fcnet_hiddens": []} | (model or {})
        )
    elif model:
        config.training(model=model)
    return config.debugging(seed=settings.get("seed", 1))


def details(algorithm, policy_id=None, **options):
    policy = rc.load_policy(algorithm, policy_id, **options)
    policy.observation_space.seed(0)
    found = [policy.act(policy.observation_space.sample(), details=True)[1] for _ in range(3)]
    return {name: np.stack([each[name] for each in found]) for name in found[0]}


def assert_alike(first, second, *names):
    for name in names:
        np.testing.assert_allclose(first[name], second[name], rtol=1e-4, atol=1e-5, err_msg=name)


def save(algorithm, folder):
    algorithm.save(str(folder))
    return folder


@pytest.mark.ray_version
@pytest.mark.parametrize("target_stack", STACKS)
@pytest.mark.parametrize("source_stack", STACKS)
def test_weights_and_filter_arrive_and_the_run_starts_afresh(
    source_stack, target_stack, build, tmp_path
):
    source = build(plain("PPO", source_stack, "filter"), 2)
    target = build(plain("PPO", target_stack, "filter", "eval", seed=2))
    report = rc.warm_start(target, save(source, tmp_path / "source"))
    assert "observation_filter" in report.loaded and not report.unused and not report.untouched
    assert_alike(details(source), details(target), "distribution_inputs", "value")
    for runner in (target.env_runner, target.eval_env_runner):
        assert runner_weights(runner).items() and all(
            torch.equal(value, weights_of(target)[name])
            for name, value in runner_weights(runner).items()
        )
        [live] = stack_of(runner).filters(runner).values()
        assert live.running_stats.n > 30
    assert target.iteration == 0 and not optimizer_of(target).state
    assert target.train()["training_iteration"] == 1 and rc.verify(target).ok


@pytest.mark.parametrize(("stack", "stock"), [("new", False), ("new", True), ("old", False)])
def test_target_networks_follow_and_stale_moments_go(stack, stock, build):
    source, target = build(tiny("DQN", stack), 1), build(tiny("DQN", stack, seed=2), 1, stock=stock)
    assert optimizer_of(target).state
    report = rc.warm_start(target, source)
    assert not report.unused and not report.untouched and not optimizer_of(target).state
    if stack == "old":
        pairs = [(target.get_policy().model, target.get_policy().target_model)]
    else:
        pairs = learner_of(target).module["default_policy"].get_target_network_pairs()
    assert all(same(online.state_dict(), copy.state_dict()) for online, copy in pairs)
    assert_alike(details(source), details(target), "q_values")


@pytest.mark.parametrize(
    ("source", "target", "names"),
    [
        (("PPO", "new"), ("APPO", "new"), ["distribution_inputs", "value"]),
        (("PPO", "old", "lstm"), ("PPO", "new", "lstm"), ["distribution_inputs", "value"]),
        (("PPO", "new", "box"), ("SAC", "new"), ["distribution_inputs"]),
        (("DQN", "old"), ("DQN", "new"), ["q_values"]),
    ],
)
def test_layers_match_by_role(source, target, names, build):
    shared = {"vf_share_layers": True} if "lstm" in source else None
    config = tiny(*target, seed=2) if target[0] == "DQN" else plain(*target, model=shared, seed=2)
    source, target = build(plain(*source)), build(config)
    rc.warm_start(target, source)
    assert_alike(details(source), details(target), *names)


@pytest.mark.parametrize("env", [envs.Unsorted, envs.UnsortedAlike])
@pytest.mark.parametrize("source_stack", STACKS)
def test_a_dict_that_the_stacks_flatten_in_different_orders(source_stack, env, build):
    config = plain("PPO", "new", env=env, seed=2)
    new = build(config.env_runners(env_to_module_connector=lambda *_: FlattenObservations()))
    old = build(plain("PPO", "old", env=env))
    rc.warm_start(*((new, old) if source_stack == "old" else (old, new)))
    obs, _ = env().reset(seed=0)
    found = [rc.load_policy(each).act(obs, details=True)[1] for each in (old, new)]
    assert_alike(*found, "distribution_inputs", "value")


def test_a_role_counts_for_more_than_a_name(build):
    split = {"head_fcnet_hiddens": [8], "head_fcnet_activation": "tanh"}
    source = build(plain(model=split))
    target = build(plain(model={"fcnet_hiddens": [8, 8]}, seed=2))
    assert rc.warm_start(target, source).sources["pi.net.mlp.0.bias"] == "pi.net.mlp.2.bias"
    assert_alike(details(source), details(target), "distribution_inputs", "value")
    head = {k: v for k, v in source.get_module().state_dict().items() if k.startswith("pi.")}
    assert {name[:3] for name in rc.warm_start(source, head).loaded} == {"pi."}


@pytest.mark.slow
@pytest.mark.parametrize(("name", "stack"), [("BC", "new"), ("BC", "old"), ("MARWIL", "new")])
def test_ppo_first_evaluates_as_its_offline_start_did(name, stack, build, tmp_path):
    evaluation = {"evaluation_duration": 3, "evaluation_config": {"explore": False}}
    source = build(with_data(plain(name, stack, lr=0.05), tmp_path / "data"), 2)
    target = build(plain("PPO", "new", "eval", seed=2, **evaluation))
    path = save(source, tmp_path / "source")
    report = rc.warm_start(target, path)
    if (name, stack) == ("BC", "new"):
        assert (
            all(re.match(r"vf\.|encoder\.critic", n) for n in report.untouched) and report.untouched
        )
    expected = rc.evaluate(path, episodes=5).returns
    assert rc.evaluate(save(target, tmp_path / "target"), episodes=5).returns == expected
    weights = weights_of(target)
    assert all(
        torch.equal(v, weights[k]) for k, v in runner_weights(target.eval_env_runner).items()
    )


@pytest.mark.slow
@pytest.mark.parametrize("stack", STACKS)
@pytest.mark.parametrize("name", ["PPO", "APPO"])
def test_remote_learners_and_runners_have_it(name, stack, build):
    source = build(plain("PPO", stack, "filter"), 1)
    actors = {"num_env_runners": 1, "num_learners": 1 if stack == "new" else 0}
    target = build(plain(name, stack, "filter", seed=2, **actors), 1, stock=name == "PPO")
    loaded = rc.warm_start(target, source).loaded
    assert_alike(details(source), details(target), "distribution_inputs")

    def look(runner):
        return runner_weights(runner), [
            f.running_stats.n for f in stack_of(runner).filters(runner).values()
        ]

    [(weights, counts)] = target.env_runner_group.foreach_env_runner(look, local_env_runner=False)
    expected = weights_of(target)
    assert all(torch.equal(v, expected[k]) for k, v in weights.items() if k.split("/")[1] in loaded)
    assert counts == look(source.env_runner)[1]
    target.train()


def test_every_kind_of_source(build, tmp_path):
    source, target = build(brief(), 1), build(brief(seed=2))
    module, path = learner_of(source).module["default_policy"], save(source, tmp_path / "source")
    torch.save({"epoch": 3, "model": module.state_dict()}, tmp_path / "wrapped.pt")
    safetensors.torch.save_file(module.state_dict(), tmp_path / "weights.safetensors")
    start = target.get_weights()
    for each in [
        module,
        learner_of(source).module,
        module.state_dict(),
        module.get_state(),
        source.get_weights(),
        source.save(str(tmp_path / "again")),
        path / "learner_group/learner/rl_module/default_policy",
        tmp_path / "wrapped.pt",
        str(tmp_path / "weights.safetensors"),
    ]:
        target.set_weights(start)
        assert not rc.warm_start(target, each).untouched
        assert same(weights_of(target), weights_of(source))


def test_a_files_code_is_not_run(build, tmp_path):
    class Network(torch.nn.Module):
        def __setstate__(self, state):
            raise AssertionError("its code has run")

    network = Network()
    network.body = torch.nn.Sequential(torch.nn.Linear(4, 8))
    (tmp_path / "network.pkl").write_bytes(cloudpickle.dumps(network))
    target = build(brief())
    rename = {"body": "encoder.actor_encoder.net.mlp"}
    report = rc.warm_start(target, tmp_path / "network.pkl", rename=rename)
    assert report.sources["encoder.actor_encoder.net.mlp.0.bias"] == "body.0.bias"
    assert torch.equal(
        target.get_module().encoder.actor_encoder.net.mlp[0].bias, network.body[0].bias
    )


def test_a_checkpoint_of_ray_1(samples, build):
    folder = samples / "releases" / "ray-1.10.0-ppo-cartpole"
    target = build(plain(model={"fcnet_hiddens": [16, 16]}))
    with pytest.raises(rc.CheckpointError, match=r"model\.fcnet_activation.*config="):
        rc.warm_start(target, folder / "checkpoint")
    rc.warm_start(target, folder / "checkpoint", config={"model": {"fcnet_activation": "tanh"}})
    expected = np.load(folder / "expected.npz")
    found = rc.load_policy(target).act_batch(expected["obs"], details=True)[1]
    np.testing.assert_allclose(found["distribution_inputs"], expected["logits"], atol=1e-5)
    np.testing.assert_allclose(found["value"], expected["values"], atol=1e-5)


def test_only_and_skip_choose_and_the_report_says_so(build):
    source, target = build(brief(), 1), build(brief(seed=2))
    before = weights_of(target)
    with pytest.raises(rc.CheckpointError, match="'vf_head' in `skip` matches no name"):
        rc.warm_start(target, source, skip=["*critic*", "vf_head"])
    report = rc.warm_start(target, source, only="encoder", skip="*critic*")
    changed = [
        n.split("/")[1] for n, v in weights_of(target).items() if not torch.equal(v, before[n])
    ]
    assert (
        changed
        == report.loaded
        == [f"encoder.actor_encoder.net.mlp.0.{n}" for n in ("weight", "bias")]
    )
    assert report.unused == report.untouched and len(report.unused) == 10
    lines = [line.split() for line in str(report).splitlines()]
    assert ["loaded", *["encoder.actor_encoder.net.mlp.0.*"] * 2] in lines
    assert ["unused", "-", "pi.net.mlp.2.*"] in lines and [
        "untouched",
        "vf.net.mlp.0.*",
        "-",
    ] in lines


@pytest.mark.parametrize("stack", STACKS)
def test_a_grown_action_space_fails_whole_and_the_offered_skip_works(stack, build):
    source = build(brief("PPO", stack, "filter"), 1)
    target = build(brief("PPO", stack, env=envs.ThreeActions, seed=2))
    before = weights_of(target)
    with pytest.raises(
        rc.CheckpointError, match=r"(?s)shape \[3, 8\].*\[2, 8\].*has none"
    ) as error:
        rc.warm_start(target, source)
    assert same(weights_of(target), before)
    skip = ast.literal_eval(re.search(r"skip=(\[.*\])", str(error.value))[1])
    report = rc.warm_start(target, source, skip=skip)
    assert len(report.untouched) == 2 and "observation_filter" in report.unused


def test_a_failure_on_the_way_is_undone(build):
    source, target = (
        build(brief("PPO", "new", "filter"), 1),
        build(brief("PPO", "new", "filter", "eval", seed=2), 1),
    )

    def state():
        count = stack_of(target).filters(target.env_runner)[None].running_stats.n
        return weights_of(target), runner_weights(target.env_runner), count

    def refuse_once(*_):
        hook.remove()
        raise RuntimeError("not now")

    source.train()
    before, hook = (
        state(),
        target.eval_env_runner.module.register_load_state_dict_pre_hook(refuse_once),
    )
    with pytest.raises(rc.CheckpointError, match="not now"):
        rc.warm_start(target, source)
    assert same(state()[0], before[0]) and same(state()[1], before[1]) and state()[2] == before[2]
    assert optimizer_of(target).state


@pytest.mark.parametrize("stack", STACKS)
def test_modules_map_target_to_source_with_their_filters(stack, build, tmp_path):
    source = build(brief("PPO", stack, "multi", "filter"), 1)
    target = build(brief("PPO", stack, "multi", "filter", seed=2))
    before = weights_of(target)
    report = rc.warm_start(target, save(source, tmp_path / "source"), modules={"p1": "p0"})
    assert_alike(details(source, "p0"), details(target, "p1"), "distribution_inputs", "value")
    assert all(torch.equal(v, before[k]) for k, v in weights_of(target).items() if "p0/" in k)
    assert {name[:2] for name in report.untouched} == {"p0"} and report.unused[0][:2] == "p1"


def test_one_module_goes_into_all_and_several_need_a_choice(build):
    single, multi = build(brief(), 1), build(brief("PPO", "new", "multi", seed=2))
    rc.warm_start(multi, single)
    for module_id in ("p0", "p1"):
        assert_alike(details(single), details(multi, module_id), "distribution_inputs")
    with pytest.raises(rc.CheckpointError, match=r"\['p0', 'p1'\].*modules="):
        rc.warm_start(single, multi)


def test_a_filter_that_the_weights_never_saw_is_refused(build):
    source, target = build(brief()), build(brief("PPO", "new", "filter"))
    with pytest.raises(rc.CheckpointError, match=r"(?s)without one.*skip=\['observation_filter"):
        rc.warm_start(target, source)
    with pytest.raises(rc.CheckpointError, match="holds no statistics"):
        rc.warm_start(target, source.get_weights())
    report = rc.warm_start(target, source, skip="observation_filter")
    assert report.untouched == ["observation_filter"]


def test_wrong_use_is_named(build, tmp_path):
    target = build(brief())
    state, other = target.get_module().state_dict(), {"body.weight": torch.ones(8, 4)}
    for arguments, options, message in [
        ((target, other), {}, r"(?s)Nothing in.*body\.weight.*rename="),
        ((target, state), {"only": "nothing"}, "matches no name"),
        ((target, other), {"rename": {"encoder": "body"}}, "source has no 'encoder'"),
        ((target, state), {"modules": {"main": "default_policy"}}, "modules="),
        ((target, state), {"skip": 3}, "skip must be"),
        ((target, {}), {}, "holds no weights"),
        ((target, 3), {}, "not a int"),
        ((target, tmp_path / "absent"), {}, "absent"),
        ((brief(), state), {}, "built Algorithm"),
    ]:
        with pytest.raises(rc.CheckpointError, match=message):
            rc.warm_start(*arguments, **options)
