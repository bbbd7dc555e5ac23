"""An old-stack model that a run has registered by name, in a process that has not."""

import numpy as np
import pytest
from ray.rllib.models import ModelCatalog
from ray.rllib.models.torch.fcnet import FullyConnectedNetwork
from ray.tune.registry import _global_registry

import rllib_ckpt as rc
from tests.configs import brief

OBS = np.random.default_rng(0).normal(size=(8, 4)).astype(np.float32)


class Doubled(FullyConnectedNetwork):
    def forward(self, input_dict, state, seq_lens):
        out, state = super().forward(input_dict, state, seq_lens)
        return 2 * out, state


@pytest.fixture
def saved(build, tmp_path, monkeypatch):
    """Saves a run, gives its actions, and then hides what it had registered."""

    def saved(name, *features):
        ModelCatalog.register_custom_model("doubled", Doubled)
        config = brief(name, "old", *features).training(model={"custom_model": "doubled"})
        build(config, 1).save(str(tmp_path))
        expected = rc.load_policy(tmp_path, trusted=True).act_batch(OBS)
        monkeypatch.setattr(_global_registry, "_prefix", tmp_path.name)
        return expected

    return saved


def test_load_algorithm_says_what_to_register(saved, tmp_path):
    saved("PPO")
    with pytest.raises(rc.CheckpointError, match=r"register_custom_model\('doubled'"):
        rc.load_algorithm(tmp_path, trusted=True)
    ModelCatalog.register_custom_model("doubled", Doubled)
    rc.load_algorithm(tmp_path, trusted=True).stop()


@pytest.mark.ray_version
@pytest.mark.parametrize("case", ["PPO", "PPO lstm", "DQN"])
def test_a_trusted_reader_imports_it(saved, tmp_path, case):
    expected = saved(*case.split())
    assert f"{__name__}.Doubled" in rc.inspect(tmp_path)["imports"]
    with pytest.raises(rc.CheckpointError, match=f"{__name__}:Doubled.*trusted=True"):
        rc.load_policy(tmp_path)
    assert (rc.load_policy(tmp_path, trusted=True).act_batch(OBS) == expected).all()


def test_a_class_that_has_moved_can_be_registered(saved, tmp_path, monkeypatch):
    expected, moved = saved("PPO"), Doubled
    monkeypatch.delitem(globals(), "Doubled")
    with pytest.raises(rc.CheckpointError, match=r"does not import.*register_custom_model"):
        rc.load_policy(tmp_path, trusted=True)
    ModelCatalog.register_custom_model("doubled", type("Moved", (moved,), {}))
    assert (rc.load_policy(tmp_path, trusted=True).act_batch(OBS) == expected).all()
