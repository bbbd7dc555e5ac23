"""A checkpoint's RLModule or Policy, built by RLlib's own catalogs and given its weights."""

import contextlib
from collections.abc import Iterator
from typing import Any

import torch
from ray.rllib.core.rl_module.apis import InferenceOnlyAPI, TargetNetworkAPI
from ray.rllib.core.rl_module.torch import TorchRLModule

from rllib_ckpt.errors import CheckpointError, UsageError, printable
from rllib_ckpt.reading.records import name_of
from rllib_ckpt.reading.view import Checkpoint
from rllib_ckpt.serving import extras
from rllib_ckpt.serving.classes import is_rllibs, real
from rllib_ckpt.serving.old_networks import build_policy
from rllib_ckpt.serving.saved import fill, spaces_of
from rllib_ckpt.state.rng import rngs_preserved


def rebuild_network(checkpoint: Checkpoint, policy_id: str, to_act: bool = False) -> Any:
    """The RLModule (new stack) or Policy (old) in a checkpoint, on the CPU, with its weights.

    Args:
        to_act: Leave out what only training needs: the critic of RLlib's own modules, and the
            optimizers of its policies.

    Raises:
        NeedsTrust: It is made of the user's own code, and was not read as trusted.
    """
    with rebuilding(checkpoint, f"the network of {policy_id!r}"):
        if checkpoint.stack == "old":
            return build_policy(checkpoint, policy_id, to_act)
        return _build_module(checkpoint, policy_id, to_act)


def choose(checkpoint: Checkpoint, policy_id: Any) -> str:
    ids = list(checkpoint.modules)
    if policy_id is None and len(ids) == 1:
        return ids[0]
    if policy_id is None or policy_id not in ids:
        problem = "several policies" if policy_id is None and ids else f"no policy {policy_id!r}"
        raise UsageError(
            printable(
                f"{checkpoint.folder.location} holds {problem}. "
                f"Give one of {sorted(ids)} as policy_id (--policy on the command line)."
            )
        )
    return policy_id


@contextlib.contextmanager
def rebuilding(checkpoint: Checkpoint, what: str) -> Iterator[None]:
    """Leaves the random generators as they were, and names what failed."""
    try:
        with rngs_preserved():
            yield
    except CheckpointError:
        raise
    except Exception as error:  # the files can hold any settings, and the user's code anything
        reason = f"{type(error).__name__}: {error}"[:500]
        raise CheckpointError(
            printable(f"Cannot rebuild {what} from {checkpoint.folder.location} ({reason}).")
        ) from error


def _build_module(checkpoint: Checkpoint, module_id: str, to_act: bool) -> Any:
    saved = checkpoint.modules[module_id]
    cls = real(saved.cls, "RLModule class", checkpoint)
    kwargs = real(saved.kwargs, "RLModule's setting", checkpoint)
    observations, actions = spaces_of(checkpoint, saved)
    if to_act and is_rllibs(name_of(cls)) and issubclass(cls, InferenceOnlyAPI):
        kwargs["inference_only"] = True
    module = cls(observation_space=observations, action_space=actions, **kwargs)
    restore_module(checkpoint, module_id, module)
    return module


def restore_module(checkpoint: Checkpoint, module_id: str, module: Any) -> None:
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
    extras.restore_module(checkpoint, module_id, module)
    if isinstance(module, torch.nn.Module):
        module.eval()
