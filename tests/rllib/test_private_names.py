"""The table of Ray's private names is complete, and true of the installed Ray."""

import ast
import importlib
import re
from pathlib import Path

import pytest
from ray.rllib.core.learner.learner import Learner
from ray.rllib.policy.policy_map import PolicyMap

import rllib_ckpt as rc
from rllib_ckpt.rllib.ray_internals import versions
from tests.configs import tiny

SOURCE = Path(rc.__file__).parent
pytestmark = pytest.mark.ray_version

TABLES = [versions.FOR_TRAINING, versions.FOR_CHECKS, versions.FOR_TOOLS]
# Private names of Python, torch and gymnasium.
NOT_RAYS = """_C _buffers _current_frames _getframe _modules _nn _non_persistent_buffers_set
    _np_random _parameters _parse_to _torchdynamo_orig_callable _version
    _is_all_true _Pickler _Unpickler _validate_args _destroy _exit _ezpickle_args _ezpickle_kwargs
    _comm_hooks _member_map_ _normal_accessor _orig_mod _replace _patch_step_function
    _global_forward_hooks _global_forward_pre_hooks"""


@pytest.mark.parametrize("table", TABLES)
def test_this_ray_has_each_name(table):
    for path in table:
        importlib.import_module(f"ray.{path.rpartition('.')[0]}")
    versions.require(table)
    with pytest.raises(rc.CheckpointError, match=r"PolicyMap\._gone.* in Ray"):
        versions.require({**table, "rllib.policy.policy_map.PolicyMap": "_deque _gone"})


def private_names_in(file):
    """Those that it uses on an object, and does not itself define."""
    used, defined = set(), set()
    for node in ast.walk(ast.parse(file.read_text())):
        if isinstance(node, ast.FunctionDef):
            defined.add(node.name)
        elif isinstance(node, ast.Attribute):
            is_own = isinstance(node.ctx, ast.Store) and ast.unparse(node.value) == "self"
            (defined if is_own else used).add(node.attr)
        elif isinstance(node, ast.Call) and re.fullmatch(
            "(get|has|set)attr", ast.unparse(node.func)
        ):
            used.update(each.value for each in node.args[1:2] if isinstance(each, ast.Constant))
    return {name for name in used if re.match("_(?!_|ckpt)", name)}, defined


def test_each_private_name_in_use_is_in_the_table():
    found = [private_names_in(file) for file in SOURCE.rglob("*.py")]
    defined = set().union(*(each for _, each in found))
    # Those that import ray.
    layers = "rllib", "serving", "verification", "evaluation", "transfer", "runs", "api", "cli"
    files = [file for layer in layers for file in (SOURCE / layer).rglob("*.py")]
    used = set().union(*(private_names_in(file)[0] for file in files))
    tables = Path(versions.__file__).read_text().partition("# Ray's private names")[2]
    listed = re.findall(r"\w+", tables + NOT_RAYS)
    assert len(used) > 60 and used - defined - set(listed) == set()


def test_a_missing_method_stops_the_build(build, monkeypatch):
    monkeypatch.delattr(PolicyMap, "_stash_least_used_policy")
    with pytest.raises(rc.CheckpointError, match=r"_stash_least_used_policy.* in Ray"):
        build(tiny("PPO", "old"))


def test_a_name_that_only_the_check_needs_leaves_the_run_unchecked(build, monkeypatch):
    monkeypatch.setitem(versions.FOR_CHECKS, f"{Learner.__module__[4:]}.Learner", "_gone")
    result = build(tiny(), verify_every=1).train()["checkpoint_check"]
    assert result["ok"] and not result["complete"] and "_gone" in result["first_skipped"]
