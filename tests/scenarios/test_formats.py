"""Checkpoints of earlier releases, of ours and of Ray, open whole. Ours open without us."""

import os
import platform
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import ray
import torch
from ray.rllib.algorithms.algorithm import Algorithm

import rllib_ckpt as rc
from rllib_ckpt.rllib.ray_internals.versions import RAY
from tests.configs import STACKS, learner_of, target_updates, tiny, weights_of
from tests.formats import (
    BUFFERS,
    KINDS,
    OBSERVATIONS,
    VISITS,
    buffer_facts,
    config_of,
    facts_of,
    filtered,
    merged_config,
    merged_facts,
    own_config,
    own_facts,
    script_config,
    script_facts,
    seating,
)
from tests.reading.views import read_checkpoint

SETS = (Path(__file__).parents[1] / "checkpoints").iterdir()
SETS = sorted(SETS, key=lambda path: (len(path.name), path.name))
# .ci/run and scripts/test-corners have other versions of Python, torch, numpy and Ray write one.
SETS += [Path(path) for path in [os.environ.get("RLLIB_CKPT_WRITTEN_ELSEWHERE")] if path]
# CI opens the newest format with the oldest versions too.
SETS = [
    pytest.param(each, id=each.name, marks=[pytest.mark.ray_version] * (each == SETS[-1]))
    for each in SETS
]


@pytest.fixture(scope="module", params=SETS)
def folder(request, tmp_path_factory):
    shutil.unpack_archive(request.param, folder := tmp_path_factory.mktemp("set"), filter="data")
    return folder


def manifest_of(path):
    return rc.load(path / "rllib_ckpt.json")


@pytest.mark.parametrize("kind", KINDS)
def test_it_opens_whole_and_trains_on(build, folder, kind):
    path, expected = folder / kind, dict(np.load(folder / f"{kind}.npz"))
    report = rc.verify(path)
    assert report.ok and report.skipped == [], report
    assert np.array_equal(rc.load_policy(path).act_batch(OBSERVATIONS), expected.pop("actions"))
    steps = expected.pop("steps")
    (restored := build(config_of(kind), verify_every=1)).restore(path)
    # Stock's own unpickles the config first, and an earlier Ray may fail on a later one's.
    is_portable = kind.endswith("new") and manifest_of(path)["format_version"] >= 5
    cls = Algorithm if is_portable or RAY >= (2, 61) else type(restored)
    own = {"env_to_module_connector": filtered} if kind.endswith("new") else {}  # so, no trust
    rebuilt = [rc.load_algorithm(path, **own), cls.from_checkpoint(str(path))]
    for algorithm in (restored, *rebuilt):
        np.testing.assert_equal({k: np.array(v) for k, v in facts_of(algorithm).items()}, expected)
        if kind == "DQN-new":
            assert target_updates(learner_of(algorithm)) == {"default_policy": 40}
        result = algorithm.train()
        assert result["num_env_steps_sampled_lifetime"] == 1.5 * steps
        assert result["checkpoint_check"]["ok"]
        algorithm.stop()


@pytest.mark.parametrize("stack", STACKS)
def test_unlisted_attributes_and_a_recorded_episode_come_back(build, folder, stack, said):
    if manifest_of(folder / "PPO-new")["format_version"] == 1:
        pytest.skip("Format 1 holds neither.")
    path, expected = folder / f"own-{stack}", dict(np.load(folder / f"own-{stack}.npz"))
    actions = rc.load_policy(path, wrappers=True).act_batch(OBSERVATIONS[:, :2])
    assert np.array_equal(actions, expected.pop("actions"))
    (restored := build(own_config(stack), verify_every=1)).restore(path)
    found = {name: np.array(value) for name, value in own_facts(restored).items()}
    if any("another version of Python or Ray" in message for message in said()):
        del found["position"], expected["position"]
    np.testing.assert_equal(found, expected)
    assert restored.train()["checkpoint_check"]["ok"]


def test_it_tells_what_its_registered_names_stood_for(folder):
    if not (path := folder / "registered").exists():
        pytest.skip("Formats 1 to 9 do not record that.")
    actions = rc.load_policy(path, trusted=True).act_batch(OBSERVATIONS)
    assert np.array_equal(actions, np.load(f"{path}.npz")["actions"])
    with pytest.raises(rc.CheckpointError, match="by `register_env`"):
        rc.evaluate(path, trusted=True)


@pytest.mark.parametrize("stack", STACKS)
@pytest.mark.parametrize("kind", BUFFERS)
def test_a_buffer_in_segments_comes_back(build, folder, stack, kind):
    if not (path := folder / f"{kind}-{stack}").exists():
        pytest.skip("Formats 1 to 3 have no segments, and 1 to 8 no set with a sparse buffer.")
    assert len(list(path.glob("local_replay_buffer/*"))) > 1 and rc.verify(path).ok
    (restored := build(BUFFERS[kind](stack))).restore(path)
    for algorithm in (restored, rc.load_algorithm(path, trusted=True)):
        np.testing.assert_equal(buffer_facts(algorithm), dict(np.load(f"{path}.npz")))
        assert algorithm.train()["training_iteration"] == 6
        algorithm.stop()


@pytest.mark.parametrize("stack", STACKS)
def test_a_script_goes_on_under_any_python(build, folder, stack, said):
    if not (path := folder / f"script-{stack}").exists():
        pytest.skip("Formats 1 to 4 hold no functions of a script.")
    (restored := build(script_config(stack), verify_every=1)).restore(path)
    assert not [line for line in said() if "Python" in line or "Counting" in line]
    before = weights_of(restored)
    assert restored.train()["checkpoint_check"]["ok"]
    assert script_facts(restored) == dict(np.load(f"{path}.npz"))
    trained = {key[:2] for key, now in weights_of(restored).items() if not now.equal(before[key])}
    assert trained == {"p0"}


def test_an_edited_first_value_takes_effect(build, folder):
    if not (path := folder / "script-new").exists():
        pytest.skip("Formats 1 to 4 hold no script.")
    (restored := build(script_config("new", level=0.25))).restore(path)
    assert script_facts(restored)["level"] == 0.25 and script_facts(restored)["results"] == 2


@pytest.mark.parametrize("stack", STACKS)
def test_what_envs_and_classes_have_learned_is_merged_with_an_edit(build, folder, stack, said):
    if not (path := folder / f"merged-{stack}").exists():
        pytest.skip("Formats 1 to 5 hold neither.")
    VISITS[:] = 0
    (restored := build(merged_config(stack, patience=50))).restore(path)
    found = {name: np.array(value) for name, value in merged_facts(restored).items()}
    np.testing.assert_equal(found, dict(np.load(f"{path}.npz")))
    assert found["shared"].all() and "Waiting.table.patience (5 -> 50)" in said()[0]


@pytest.mark.parametrize("stack", STACKS)
def test_a_function_of_another_python_is_not_run(build, folder, stack, said):
    path = folder / f"script-{stack}-reseated"
    ours = platform.python_version().rpartition(".")[0]
    if not path.exists() or manifest_of(path)["versions"]["python"].startswith(ours):
        pytest.skip("It holds no functions of another Python.")
    with pytest.raises(rc.CheckpointError, match=r"config has another.*\['policy_mapping_fn'\]"):
        build(script_config(stack)).restore(path)
    (restored := build(script_config(stack), start_fresh=["policy_mapping_fn"])).restore(path)
    assert "New: policy_mapping_fn" in str(said()) and "matches nothing" not in str(said())
    restored.train()
    with pytest.raises(rc.CheckpointError, match=r"another version of Python.*load_algorithm"):
        type(restored).from_checkpoint(path)
    changed = script_config(stack).multi_agent(policy_mapping_fn=seating("p0", "p0"))
    build(changed).restore(path)
    assert any("settings differ" in line and "policy_mapping_fn" in line for line in said())


def test_a_run_goes_on_and_prunes_what_it_wrote(build, folder, tmp_path):
    if not (folder / "run").exists():
        pytest.skip("Formats 1 and 2 hold no run.")
    expected = np.load(folder / "run.npz")
    run = rc.Run(shutil.copytree(folder / "run", tmp_path / "run"), keep=1)
    assert rc.inspect(run.best)["return"] == max(expected["returns"])
    (result,) = run.train(build(config_of("PPO-old")), 3)
    lengths = result["env_runners"]["hist_stats"]["episode_lengths"]
    assert lengths[: len(expected["lengths"])] == list(expected["lengths"])
    assert run.checkpoints == sorted({run.best, tmp_path / "run" / "checkpoint_000003"})
    assert not (tmp_path / "run" / "checkpoint_000002").exists() or run.best.name[-1] == "2"


def test_a_run_that_has_gone_back_keeps_its_line_and_its_history(build, folder, tmp_path):
    if not (folder / "rolled-back").exists():
        pytest.skip("Formats 1 to 6 hold no rollback.")
    run = rc.Run(shutil.copytree(folder / "rolled-back", tmp_path / "run"))
    facts = rc.inspect(run.latest)
    assert facts["metadata"] == {"note": "second try"} and facts["resumed_from"]["iteration"] == 1
    algorithm = build(config_of("PPO-old"))
    assert run.resume(algorithm) and [row["mark"] for row in run.history] == [0, 1]
    algorithm.restore(tmp_path / "run" / "checkpoint_000003")
    list(run.train(algorithm, 4))
    assert [row.get("mark") for row in run.history] == [0, 0, 0, None]


def test_what_sampling_showed_is_there(folder):
    if not (folder / "ordered").exists():
        pytest.skip("Formats 1 to 7 record neither the order of keys nor who played.")
    saved = np.load(folder / "ordered.npz")
    action = rc.load_policy(folder / "ordered").act({key: saved[key] for key in "ab"})
    np.testing.assert_allclose(action, saved["action"], atol=1e-5)
    for stack in STACKS:
        assert sorted(map(list, read_checkpoint(folder / f"script-{stack}").seats().values())) == [
            ["p0"],
            ["p1"],
        ]


WITHOUT_US = """
import sys
sys.modules["rllib_ckpt"] = None
import ray, torch
from ray.rllib.core.rl_module.rl_module import RLModule
from tests.configs import tiny, weights_of
ray.init(sys.argv[1])
algorithm = tiny("PPO", "new", "filter").build_algo()
algorithm.restore(sys.argv[2])
module = RLModule.from_checkpoint(sys.argv[2] + "/learner_group/learner/rl_module/default_policy")
found = weights_of(algorithm), module.state_dict()
torch.save((*found, algorithm.train()["training_iteration"]), "out")
"""


def test_stock_rllib_restores_ours_without_this_package(build, tmp_path):
    (saved := build(tiny("PPO", "new", "filter"), 1, exact_resume=True)).save(tmp_path / "saved")
    address = ray.get_runtime_context().gcs_address
    command = [sys.executable, "-c", WITHOUT_US, address, tmp_path / "saved"]
    subprocess.run(command, cwd=tmp_path, check=True)
    weights, module, iteration = torch.load(tmp_path / "out")
    for key, value in weights_of(saved).items():
        assert value.equal(weights[key]) and value.equal(module[key.partition("/")[2]])
    assert iteration == 2
