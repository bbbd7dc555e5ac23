"""The commands agree on `--trusted`, and on where the user's code is found."""

import importlib
import json
import shutil
import sys

import pytest
from click.testing import CliRunner
from ray.rllib.core.rl_module.rl_module import RLModuleSpec

import rllib_ckpt as rc
from rllib_ckpt.cli import main
from tests.configs import STACKS, brief

NETS = """
from ray.rllib.algorithms.ppo.torch.default_ppo_torch_rl_module import DefaultPPOTorchRLModule
from ray.rllib.models.torch.fcnet import FullyConnectedNetwork
class New(DefaultPPOTorchRLModule): pass
class Old(FullyConnectedNetwork): pass
"""
COMMANDS = ["evaluate {} --episodes 1", "export {} policy.pt2", "verify {}"]


@pytest.fixture(scope="module", params=STACKS)
def saved(request, cluster, tmp_path_factory):
    """A project's folder, with a run of its own network."""
    folder = tmp_path_factory.mktemp("project")
    (folder / "my_nets.py").write_text(NETS)
    with pytest.MonkeyPatch.context() as patch:
        patch.syspath_prepend(folder)
        nets, config = importlib.import_module("my_nets"), brief("PPO", request.param)
        if request.param == "new":
            config.rl_module(rl_module_spec=RLModuleSpec(nets.New))
        else:
            config.training(model={"custom_model": nets.Old})
        algorithm = rc.enable(config, verify_every=0).build_algo()
        algorithm.save(folder / "run" / "checkpoint_000000")
        algorithm.stop()
    del sys.modules["my_nets"]
    return folder


@pytest.fixture
def command(monkeypatch):
    """As in a new process that starts in `folder`."""

    def command(folder, line):
        with monkeypatch.context() as patch:
            patch.chdir(folder)
            patch.setattr(sys, "path", [each for each in sys.path if each])
            result = CliRunner().invoke(main, line.split(), catch_exceptions=False)
        sys.modules.pop("my_nets", None)
        return result

    return command


@pytest.mark.parametrize("line", COMMANDS)
def test_the_code_comes_from_the_current_folder_with_trust(saved, command, line):
    refused = command(saved, line.format("run"))
    assert refused.exit_code == 2 and "--trusted" in refused.stderr
    trusted = command(saved, line.format("run") + " --trusted")
    assert trusted.exit_code == 0, trusted.output
    elsewhere = command(saved / "run", line.format("checkpoint_000000") + " --trusted")
    assert elsewhere.exit_code == 1 and "my_nets" in elsewhere.output


def test_ones_own_network_acts_without_the_optimizers_file(saved, command, tmp_path):
    path = shutil.copytree(saved / "run" / "checkpoint_000000", tmp_path / "lean")
    (path / "learner_group" / "learner" / "state.pkl").unlink(missing_ok=True)
    result = command(saved, f"evaluate {path} --episodes 1 --trusted")
    assert result.exit_code == 0, result.output


def test_verify_says_why_a_probe_did_not_run(saved, command):
    report = json.loads(command(saved, "verify run --json").stdout)
    assert (report["ok"], report["needs_trust"], report["unproven"]) == (True, True, [])
    result = command(saved / "run", "verify . --json --trusted")
    assert json.loads(result.stdout)["unproven"] == ["checkpoint_000000/default_policy"]
    assert result.exit_code == 1
