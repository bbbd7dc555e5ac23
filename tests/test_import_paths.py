"""What users' checkpoints and Tune's pickles import from this package goes on importing.

The tests of resuming and of Tune see to it that their files name nothing else.
"""

import importlib
import importlib.util
import pickle
import pkgutil

import pytest
from ray import cloudpickle

import rllib_ckpt as rc
from rllib_ckpt import to_torch
from tests.pickled_names import BY_MODULE, names_in

pytestmark = pytest.mark.ray_version


@pytest.mark.parametrize("module", BY_MODULE)
def test_a_pinned_name_resolves(module):
    names = BY_MODULE[module].split()
    if not importlib.util.find_spec("ray.rllib.algorithms.tqc"):  # earlier releases lack it
        names = [name for name in names if not name.startswith("TQC")]
    for name in names:
        assert callable(pkgutil.resolve_name(f"rllib_ckpt.{module}:{name}"))


@pytest.mark.parametrize(
    "module",
    [
        *("api", "cli", "evaluation", "reading", "rllib", "runs", "serving", "state", "storage"),
        *("state.tree", "state.merging", "storage.pending", "rllib.parts.settings", "transfer"),
    ],
)
def test_a_module_with_a_common_name_imports(module):
    """Code that uses `rc`, `self.state` and `tree` is pickled with `rllib_ckpt.state.tree`."""
    assert importlib.import_module(f"rllib_ckpt.{module}").__name__ == f"rllib_ckpt.{module}"


def test_a_moved_name_is_the_very_object_and_an_unknown_one_is_missing():
    assert pickle.loads(b"crllib_ckpt.api.tune\nTuneCallback\n.") is rc.TuneCallback
    with pytest.raises(AttributeError):
        pickle.loads(b"crllib_ckpt.api.tune\nNothing\n.")
    with pytest.raises(ModuleNotFoundError):
        importlib.import_module("rllib_ckpt.api.nothing")


def test_names_are_found_wherever_a_pickle_lies(tmp_path):
    class Mine(rc.PPO):
        def convert(self, state):
            return to_torch(state, "cpu")

    (tmp_path / "a.pkl").write_bytes(cloudpickle.dumps([Mine, cloudpickle.dumps(rc.DQN)]))
    (tmp_path / "b.json").write_text(f'"{cloudpickle.dumps(rc.CheckpointError()).hex()}"')
    assert names_in(tmp_path) == {
        "rllib.classes:PPO",
        "rllib.classes:DQN",
        "state.convert:to_torch",
        "errors:CheckpointError",
    }
