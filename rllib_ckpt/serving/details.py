"""What a network knows beside its action, under the same names on both API stacks.

All of it is torch on a batch, so that an export traces the code that `act` runs.
"""

import contextlib
import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
import tree
from gymnasium import Space, spaces
from ray.rllib.algorithms.sac.sac_torch_model import SACTorchModel
from ray.rllib.core.columns import Columns
from ray.rllib.core.rl_module import RLModule
from ray.rllib.core.rl_module.apis import QNetAPI, ValueFunctionAPI
from ray.rllib.policy import Policy
from ray.rllib.policy.sample_batch import SampleBatch
from ray.rllib.utils.exploration import SoftQ

from rllib_ckpt.errors import CheckpointError, Misfit, explained
from rllib_ckpt.reading.files.records import fields_of, has_users_class, name_of
from rllib_ckpt.reading.releases import roles
from rllib_ckpt.reading.releases.folders import Folder
from rllib_ckpt.reading.releases.view import Checkpoint
from rllib_ckpt.rllib.sac_catalogs import JointCriticCatalog
from rllib_ckpt.serving import ops
from rllib_ckpt.serving.classes import is_rllibs
from rllib_ckpt.serving.extras import has_joint_critic
from rllib_ckpt.serving.networks import rebuild_network
from rllib_ckpt.state.devices import Device, to_device

PROBABILITIES, DISTRIBUTION_INPUTS = "probabilities", "distribution_inputs"
VALUE, Q_VALUES = "value", "q_values"
FETCHES = (SampleBatch.ACTION_DIST_INPUTS, SampleBatch.VF_PREDS, Q_VALUES)  # of an old Policy

Tensors = dict[str, torch.Tensor]

# Their networks can have a value head, which no loss reaches.
_WITHOUT_CRITIC = ("BC", "PG", "SimpleQ")
# The setting that turns the value loss off when it is 0 or False, by algorithm.
_CRITIC_SWITCHES = {
    "PPO": ("use_critic", "vf_loss_coeff"),
    "A2C": ("use_critic", "vf_loss_coeff"),
    "A3C": ("use_critic", "vf_loss_coeff"),
    "APPO": ("vf_loss_coeff",),
    "IMPALA": ("vf_loss_coeff",),
    "MARWIL": ("beta", "vf_coeff"),
}


class ModuleDetails:
    """Of an RLModule. If that was built without its critic, a whole one is built at first use."""

    def __init__(
        self, checkpoint: Checkpoint, module_id: str, module: RLModule, device: Device
    ) -> None:
        self.module, self._critic, self._device = module, module, device
        overrides = fields_of(checkpoint.config.get("algorithm_config_overrides_per_module"))
        config = checkpoint.config | fields_of(overrides.get(module_id))
        self._is_value_trained = _trains_value(checkpoint.algorithm, config)
        self._has_value = isinstance(module, ValueFunctionAPI) and self._is_value_trained
        self._has_q = isinstance(module, QNetAPI)
        self._unbuilt: Checkpoint | None = None
        # DQN acts with its Q-network. A recurrent module is always whole, so its critic's state
        # advances at every step.
        acts_on_q = hasattr(module, "uses_dueling")
        if not module.inference_only or acts_on_q or not (self._has_value or self._has_q):
            return
        if checkpoint.modules[module_id].kwargs.get("inference_only"):  # saved without a critic
            self._has_value = self._has_q = False
            return
        self._unbuilt = _critic_alone(checkpoint, module_id, module)
        if has_users_class(checkpoint.modules[module_id].kwargs.get("catalog_class")):
            with contextlib.suppress(CheckpointError):  # which must not keep it from acting
                self._build(checkpoint, module_id)  # its attributes are in the files, open for now

    def critic(self) -> RLModule:
        if self._unbuilt:
            [(module_id, saved)] = self._unbuilt.modules.items()
            saved.weights |= self.module.state_dict()
            self._build(self._unbuilt, module_id)
        return self._critic

    def _build(self, checkpoint: Checkpoint, module_id: str) -> None:
        try:
            self._critic = to_device(_whole_module(checkpoint, module_id), self._device)
        except CheckpointError as error:
            raise CheckpointError(
                "This policy can act, but gives no details, since its critic cannot be rebuilt.",
                *error.args,
            ) from error
        self._unbuilt = None

    def of(self, inputs: dict[str, Any], outputs: dict[str, Any], actions: Any) -> Tensors:
        """From the module's own inputs, outputs and actions. The actions have no time axis."""
        critic = self.critic()
        logits, found = outputs.get(Columns.ACTION_DIST_INPUTS), {}
        problem = f"The critic of {type(self.module).__name__} fails on the inputs that it acts on"
        with explained(problem, "Act without details."), torch.no_grad():
            if Columns.VF_PREDS in outputs and self._is_value_trained:
                found[VALUE] = outputs[Columns.VF_PREDS]
            elif self._has_value:
                found[VALUE] = critic.compute_values(copied(inputs))
            if self._has_q:
                is_discrete = isinstance(self.module.action_space, spaces.Discrete)
                chosen = {} if is_discrete else {Columns.ACTIONS: actions}
                q_values = critic.compute_q_values(copied(inputs) | chosen)
                found[Q_VALUES] = q_values["qf_preds"] if isinstance(q_values, dict) else q_values
                if logits is None and is_discrete:
                    logits = found[Q_VALUES]
        if torch.is_tensor(logits):
            found = {DISTRIBUTION_INPUTS: logits, **found}
        if self.module.is_stateful():
            found = {name: x[:, 0] if x.dim() > 1 else x for name, x in found.items()}
        if DISTRIBUTION_INPUTS not in found:
            return found
        cls = self.module.get_inference_action_dist_cls()
        users = None if cls is None or _is_stock(cls) else cls.from_logits
        return _probabilities(found[DISTRIBUTION_INPUTS], self.module.action_space, users) | found


class PolicyDetails:
    """Of an old-stack Policy."""

    def __init__(self, checkpoint: Checkpoint, policy_id: str, policy: Policy) -> None:
        self.policy, self._acts_on_q = policy, checkpoint.algorithm == "SimpleQ"
        self._has_value = _trains_value(checkpoint.algorithm, checkpoint.modules[policy_id].config)
        self._model = getattr(policy, "model", None)
        # RLlib's pattern for a centralised critic trains that in place of `value_function`.
        if hasattr(self._model, "central_value_function"):
            self._has_value = False

    def of(self, obs: Any, fetches: Tensors, actions: Any) -> Tensors:
        """From the model's observations, and the policy's extra fetches and actions."""
        policy, found = self.policy, {}
        logits = fetches.get(SampleBatch.ACTION_DIST_INPUTS)
        if logits is not None:
            users = None
            if policy.dist_class is not None and not _is_stock(policy.dist_class):
                users = functools.partial(policy.dist_class, model=self._model)
            found = _probabilities(logits, policy.action_space, users)
            found[DISTRIBUTION_INPUTS] = logits
        if self._has_value and SampleBatch.VF_PREDS in fetches:
            found[VALUE] = fetches[SampleBatch.VF_PREDS]
        if Q_VALUES in fetches:
            # RLlib's distributions have divided these by their temperatures, in place.
            temperature = policy.config.get("categorical_distribution_temperature", 1.0)
            found[Q_VALUES] = fetches[Q_VALUES] * temperature * soft_q_temperature(policy)
        elif self._acts_on_q:
            found[Q_VALUES] = found[DISTRIBUTION_INPUTS]
        elif isinstance(self._model, SACTorchModel):
            found[Q_VALUES] = self._sac_q_values(obs, actions)
        return found

    def _sac_q_values(self, obs: Any, actions: Any) -> torch.Tensor:
        model: Any = self._model
        is_discrete = isinstance(self.policy.action_space, spaces.Discrete)
        chosen = None if is_discrete else ops.flat(actions)
        with torch.no_grad():
            features, _ = model(SampleBatch(obs=obs), [], None)
            q_values, _ = model.get_q_values(features, chosen)
            if self.policy.config["twin_q"]:
                q_values = torch.minimum(q_values, model.get_twin_q_values(features, chosen)[0])
        return q_values if is_discrete else q_values[:, 0]


def soft_q_temperature(policy: Policy) -> float:
    exploration = getattr(policy, "exploration", None)
    return exploration.temperature if isinstance(exploration, SoftQ) else 1.0


def copied(batch: dict[str, Any]) -> dict[str, Any]:
    """Modules, distributions and connectors may change the dicts and tensors that they get."""
    return tree.map_structure(lambda x: x.clone() if torch.is_tensor(x) else x, dict(batch))


def as_arrays(details: Tensors) -> dict[str, np.ndarray]:
    return {name: tensor.detach().cpu().numpy().copy() for name, tensor in details.items()}


def _critic_alone(checkpoint: Checkpoint, module_id: str, acting: RLModule) -> Checkpoint:
    """All that a policy keeps for details that may never be asked for."""
    saved, have = checkpoint.modules[module_id], acting.state_dict()
    weights = {
        name: value
        for name, value in saved.weights.items()
        if name not in have and not roles.is_in_target_network(name)
    }
    unread = Folder(checkpoint.folder.source, checkpoint.folder.trusted)
    return Checkpoint(unread, "new", {module_id: dataclasses.replace(saved, weights=weights)})


def _whole_module(checkpoint: Checkpoint, module_id: str) -> RLModule:
    try:
        return rebuild_network(checkpoint, module_id)
    except Misfit:
        saved = checkpoint.modules[module_id]
        if not has_joint_critic(saved):
            raise
    joint = dataclasses.replace(saved, kwargs=saved.kwargs | {"catalog_class": JointCriticCatalog})
    return rebuild_network(dataclasses.replace(checkpoint, modules={module_id: joint}), module_id)


def _trains_value(algorithm: str | None, config: dict[str, Any]) -> bool:
    switches = _CRITIC_SWITCHES.get(algorithm or "", ())
    return algorithm not in _WITHOUT_CRITIC and all(config.get(key, 1) != 0 for key in switches)


def _is_stock(distribution: Any) -> bool:
    """RLlib binds a distribution's arguments with a partial, or with a subclass of its own."""
    cls: Any = distribution.func if isinstance(distribution, functools.partial) else distribution
    names = [name_of(base) for base in cls.__mro__]
    return all(is_rllibs(name) or name.startswith(("abc.", "builtins.")) for name in names)


def _probabilities(
    logits: torch.Tensor, space: Space, users_distribution: Callable[[torch.Tensor], Any] | None
) -> Tensors:
    """Of each discrete choice, side by side as their logits are. Empty for other actions."""
    if users_distribution and isinstance(space, spaces.Discrete):
        distribution = users_distribution(logits.clone())
        first = torch.zeros_like(logits[:, 0], dtype=torch.long)
        logps = [distribution.logp(first + action) for action in range(int(space.n))]
        return {PROBABILITIES: torch.stack(logps, 1).exp()}
    parts = tree.flatten(ops.leaves(space))
    is_discrete = all(isinstance(part, spaces.Discrete | spaces.MultiDiscrete) for part in parts)
    if users_distribution or not is_discrete:
        return {}
    sizes = [int(size) for part in parts for size in ops.choices(part)]
    if sum(sizes) != logits.shape[-1]:
        return {}
    return {PROBABILITIES: torch.cat([part.softmax(-1) for part in logits.split(sizes, -1)], -1)}
