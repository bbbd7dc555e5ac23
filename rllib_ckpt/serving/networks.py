"""A checkpoint's RLModule or Policy, built by RLlib's own catalogs and given its weights."""

import contextlib
import math
from collections.abc import Iterator
from typing import Any

import torch
from ray.rllib.core.rl_module import RLModule
from ray.rllib.core.rl_module.apis import InferenceOnlyAPI, TargetNetworkAPI
from ray.rllib.core.rl_module.torch import TorchRLModule

from rllib_ckpt.errors import CheckpointError, Misfit, UsageError, explained
from rllib_ckpt.reading.files.records import fields_of, has_users_class, name_of
from rllib_ckpt.reading.releases.view import Checkpoint, Module
from rllib_ckpt.serving import extras
from rllib_ckpt.serving.classes import is_rllibs, real
from rllib_ckpt.serving.extras import fill, spaces_of
from rllib_ckpt.serving.old_networks import build_policy
from rllib_ckpt.state.rng import rngs_preserved

# What may be built: with target networks and critics that were not saved, and some to spare.
_TIMES_SAVED, _SPARE_VALUES = 8, 2**24
_LEAST_VALUES = 1024  # what a tensor counts for, so that a million tiny layers are over too


class Oversized(Misfit):
    """The config asks for a network far larger than the saved weights."""


class _SizeLimit(torch.overrides.TorchFunctionMode):
    """Raises before the memory is spent. torch's layers all get theirs from `torch.empty`."""

    def __init__(self, checkpoint: Checkpoint, saved: Module) -> None:
        sizes = [math.prod(getattr(value, "shape", ())) for value in saved.weights.values()]
        self.left = _TIMES_SAVED * (sum(sizes) + _LEAST_VALUES * len(sizes)) + _SPARE_VALUES
        self.message = (
            f"The saved weights do not fit the network of {checkpoint.folder}: they hold "
            f"{sum(sizes):,} values, and its settings ask for more than {self.left:,}."
        )

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func is torch.empty:
            self.left -= _LEAST_VALUES + func(*args, **kwargs | {"device": "meta"}).numel()
            if self.left < 0:
                raise Oversized(self.message)
        return func(*args, **kwargs)


def rebuild_network(checkpoint: Checkpoint, policy_id: str, to_act: bool = False) -> Any:
    """The RLModule (new stack) or Policy (old) in a checkpoint, on the CPU, with its weights.

    Args:
        to_act: Leave out what only training needs: the critic of RLlib's own modules, and the
            optimizers of its policies.

    Raises:
        NeedsTrust: It is made of the user's own code, and was not read as trusted.
        Misfit: The weights are not those of the network that its settings describe.
    """
    saved = checkpoint.modules[policy_id]
    # The user's own network may build more than it saves, such as a frozen encoder.
    limit = (
        contextlib.nullcontext()
        if is_users(checkpoint, policy_id)
        else _SizeLimit(checkpoint, saved)
    )
    with rebuilding(checkpoint, f"the network of {policy_id!r}"), limit:
        if checkpoint.stack == "old":
            return build_policy(checkpoint, policy_id, to_act)
        return _build_module(checkpoint, policy_id, to_act)


def refuse_oversized(checkpoint: Checkpoint) -> None:
    """For a caller that has RLlib build the networks, where no limit can be set."""
    for key in checkpoint.modules:
        try:
            if not is_users(checkpoint, key):
                rebuild_network(checkpoint, key, to_act=True)
        except Oversized:
            raise
        except CheckpointError:  # what cannot be served may still train
            continue


def acting_ids(checkpoint: Checkpoint) -> list[str]:
    """Without the modules that only a Learner has, such as a curiosity model, if any others are."""
    # RLlib does not pass `learner_only` from a spec to its module.
    specs = fields_of(fields_of(checkpoint.config.get("_rl_module_spec")).get("rl_module_specs"))
    acting = [
        key
        for key, saved in checkpoint.modules.items()
        if not saved.kwargs.get("learner_only")
        and not fields_of(specs.get(key)).get("learner_only")
    ]
    return acting or list(checkpoint.modules)


def trained_ids(checkpoint: Checkpoint) -> list[str]:
    """All that act, unless `policies_to_train` is a list."""
    trained, acting = checkpoint.config.get("policies_to_train"), acting_ids(checkpoint)
    if not isinstance(trained, list | tuple | set | frozenset):
        return acting
    return [key for key in acting if key in trained]


def choose(checkpoint: Checkpoint, policy_id: str | None) -> str:
    ids, policy_id = list(checkpoint.modules), policy_id or checkpoint.named
    if policy_id is None and len(acting := acting_ids(checkpoint)) == 1:
        return acting[0]
    if policy_id is None or policy_id not in ids:
        problem = "several policies" if policy_id is None and ids else f"no policy {policy_id!r}"
        trained = trained_ids(checkpoint)
        hint = f" The run trains {trained[0]!r}." if len(trained) == 1 < len(ids) else ""
        raise UsageError(
            f"{checkpoint.folder} holds {problem}. "
            f"Give one of {sorted(ids)} as policy_id (--policy on the command line).{hint}"
        )
    return ids[ids.index(policy_id)]  # and not numpy's text, from a mapping that draws lots


@contextlib.contextmanager
def rebuilding(checkpoint: Checkpoint, what: str) -> Iterator[None]:
    """Leaves the random generators as they were, and names what failed."""
    with explained(f"Cannot rebuild {what} from {checkpoint.folder}"), rngs_preserved():
        yield


def is_users(checkpoint: Checkpoint, policy_id: str) -> bool:
    """Whether building it runs the user's code."""
    saved = checkpoint.modules[policy_id]
    code = [saved.cls, saved.kwargs.get("catalog_class"), saved.config.get("policy_class")]
    is_custom = has_users_class(code) or fields_of(saved.config.get("model")).get("custom_model")
    return checkpoint.folder.trusted and bool(is_custom)


def _build_module(checkpoint: Checkpoint, module_id: str, to_act: bool) -> Any:
    saved = checkpoint.modules[module_id]
    cls = real(saved.cls, "RLModule class", checkpoint)
    kwargs = real(saved.kwargs, "RLModule's setting", checkpoint)
    observations, actions = spaces_of(checkpoint, saved)
    if to_act and is_rllibs(name_of(cls)) and issubclass(cls, InferenceOnlyAPI):
        kwargs["inference_only"] = True
    module = cls(observation_space=observations, action_space=actions, **kwargs)
    restore_module(checkpoint, module_id, module, to_act)
    return module


def restore_module(
    checkpoint: Checkpoint, module_id: str, module: RLModule, to_act: bool = True
) -> None:
    weights = checkpoint.modules[module_id].weights
    if module.inference_only and isinstance(module, InferenceOnlyAPI):
        unused, built = tuple(module.get_non_inference_attributes()), module.state_dict()
        weights = {k: v for k, v in weights.items() if k in built or not k.startswith(unused)}
    if isinstance(module, TargetNetworkAPI) and weights.keys() - module.state_dict().keys():
        module.make_target_networks()  # the Learner's job
    if type(module).set_state is TorchRLModule.set_state:
        fill(checkpoint, module, weights)
    else:
        module.set_state(weights)
    extras.restore_module(checkpoint, module_id, module, to_act)
    if isinstance(module, torch.nn.Module):
        module.eval()
