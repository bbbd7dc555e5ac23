"""The one parser of what we save, and what it says of a later release's checkpoint."""

import dataclasses

import pytest

import rllib_ckpt as rc
from rllib_ckpt import schema
from rllib_ckpt.rllib import options
from tests.configs import STACKS, brief, same, weights_of

KEY = "rllib_ckpt"


def places_in(state):
    """Our dicts in a state, by a name for the test's report."""
    extras = state[KEY]
    runner = extras["runners"]["train"][0]
    if "worker" in state:
        part = state["worker"]["policy_states"]["default_policy"][KEY]
    else:
        part = state["learner_group"]["learner"][KEY]
    return {
        "algorithm": extras,
        "settings": extras["settings"],
        "probe": extras["probes"]["default_policy"],
        "declared": extras["declared"][0],
        "runner": runner,
        "runner's state": runner["state"][0],
        "in flight": runner["exact"],
        "learner or policy": part,
    }


@pytest.mark.parametrize("stack", STACKS)
def test_a_key_from_a_later_release_asks_for_an_upgrade(build, stack):
    algorithm = build(brief("PPO", stack), exact_resume=True)
    state = algorithm.get_state()
    algorithm.train()
    weights = weights_of(algorithm)
    for name, place in places_in(state).items():
        place["novelty"] = 1
        with pytest.raises(rc.CheckpointError, match=r"'novelty'.*Upgrade rllib_ckpt"):
            algorithm.set_state(state)
        del place["novelty"]
        assert same(weights_of(algorithm), weights), name
    del state[KEY]["counters"]
    with pytest.raises(rc.CheckpointError, match="has no 'counters'"):
        algorithm.set_state(state)


@pytest.mark.parametrize("stack", STACKS)
def test_an_option_from_a_later_release_asks_for_an_upgrade(build, stack, tmp_path, monkeypatch):
    fields = [("novelty", bool, True)]
    later = dataclasses.make_dataclass("Later", fields, bases=(options.Options,), frozen=True)
    with monkeypatch.context() as patch:
        patch.setattr(options, "Options", later)
        build(brief("PPO", stack)).save(tmp_path)
    for load in (rc.PPO.from_checkpoint, rc.load_algorithm):
        with pytest.raises(rc.CheckpointError, match=r"'novelty'.*Upgrade rllib_ckpt"):
            load(tmp_path)


def test_every_reader_asks_for_the_upgrade(build, tmp_path):
    state = (algorithm := build(brief())).get_state()
    state[KEY]["novelty"] = 1
    algorithm.save_to_path(tmp_path, state=state)
    for read in (algorithm.restore, rc.load_policy, rc.load_algorithm):
        with pytest.raises(rc.CheckpointError, match="Upgrade rllib_ckpt"):
            read(tmp_path)
    assert "Upgrade rllib_ckpt" in rc.verify(tmp_path).differences[0].found
    assert rc.load(tmp_path)["algorithm_state.pkl"][KEY]["novelty"] == 1


def test_a_migration_runs_before_the_keys_are_checked(monkeypatch):
    def rename(saved):
        return {"kept" if key == "attributes" else key: value for key, value in saved.items()}

    earlier = {"format_version": 1, "attributes": {"a": 1}, "edits": {}}
    monkeypatch.setattr(schema, "FORMAT_VERSION", 3)
    monkeypatch.setitem(schema.MIGRATIONS, ("PartExtras", 2), rename)
    assert schema.parse(schema.PartExtras, earlier, "It")["kept"] == {"a": 1}
    with pytest.raises(rc.CheckpointError, match=r"version 4.*Upgrade"):
        schema.parse(schema.PartExtras, {**earlier, "format_version": 4}, "It")
