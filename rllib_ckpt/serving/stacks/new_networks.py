"""A checkpoint's RLModule, built by RLlib's own catalogs, and the critic that gives its details."""

import contextlib
import dataclasses
from typing import Any

import torch
import tree
from gymnasium import spaces
from ray.rllib.algorithms.algorithm import Algorithm
from ray.rllib.core.columns import Columns
from ray.rllib.core.rl_module import RLModule
from ray.rllib.core.rl_module.apis import (
    InferenceOnlyAPI,
    QNetAPI,
    TargetNetworkAPI,
    ValueFunctionAPI,
)
from ray.rllib.core.rl_module.multi_rl_module import MultiRLModule
from ray.rllib.core.rl_module.torch import TorchRLModule
from ray.rllib.utils.checkpoints import Checkpointable

from rllib_ckpt import schema
from rllib_ckpt.errors import CheckpointError, Misfit, explained
from rllib_ckpt.reading.files.records import fields_of, has_users_class
from rllib_ckpt.reading.releases import roles
from rllib_ckpt.reading.releases.folders import Folder
from rllib_ckpt.reading.releases.view import Checkpoint, Module
from rllib_ckpt.rllib.networks import probe
from rllib_ckpt.rllib.ray_types import StateDict
from rllib_ckpt.rllib.sac_catalogs import IS_SPLIT_TODAY, JointCriticCatalog
from rllib_ckpt.rllib.stacks import stack_of
from rllib_ckpt.rllib.user_state import scopes
from rllib_ckpt.serving.actor import (
    DISTRIBUTION_INPUTS,
    Q_VALUES,
    VALUE,
    Tensors,
    is_stock_distribution,
    probabilities,
    trains_value,
)
from rllib_ckpt.serving.global_layers import made_own
from rllib_ckpt.serving.saved_networks import (
    building,
    fill,
    parsed_extras,
    put_changes,
    recorded_probe,
    refuse_differences,
    runner_state,
    spaces_of,
)
from rllib_ckpt.serving.spares import made_once
from rllib_ckpt.serving.stock_classes import is_rllibs, real
from rllib_ckpt.state import attributes
from rllib_ckpt.state.devices import Device, to_device
from rllib_ckpt.storage.files import Sink
from rllib_ckpt.storage.location import Location
from rllib_ckpt.storage.names import CONSTRUCTOR, LEARNER


def configure(checkpoint: Checkpoint, given: dict[str, Any]) -> None:
    if model := fields_of(given.get("_model_config")):
        for module in checkpoint.modules.values():
            module.kwargs["model_config"] = fields_of(module.kwargs.get("model_config")) | model


def rebuild(checkpoint: Checkpoint, module_id: str, to_act: bool = False) -> RLModule:
    saved = checkpoint.modules[module_id]
    with building(checkpoint, module_id):
        cls = real(saved.cls, "RLModule class", checkpoint)
        kwargs = real(saved.kwargs, "RLModule's setting", checkpoint)
        observations, actions = spaces_of(checkpoint, saved)
        if to_act and is_rllibs(cls) and issubclass(cls, InferenceOnlyAPI):
            kwargs["inference_only"] = True
        kwargs = {"observation_space": observations, "action_space": actions, **kwargs}
        module = made_once((cls, kwargs), lambda _: made_own(cls(**kwargs), saved.weights))
        _restore(checkpoint, module_id, module, to_act)
    return made_own(module)


def torch_network(module: RLModule) -> RLModule:
    return module


def prove(checkpoint: Checkpoint, module_id: str, acting: Any = None) -> None:
    if not (recorded := recorded_probe(checkpoint, module_id)):
        return
    if acting is None:
        acting = rebuild(checkpoint, module_id, to_act=True)
    if differences := probe.replay(acting, recorded, module_id, partly=acting.inference_only):
        # It has a runner's attributes, and the probe is of the Learner's.
        try:
            learning = rebuild(checkpoint, module_id)
        except CheckpointError:
            refuse_differences(differences)
        refuse_differences(probe.replay(learning, recorded, module_id))


def write(algorithm: Algorithm, sink: Sink, state: StateDict) -> None:
    stack_of(algorithm).write(algorithm, sink, state)


def write_stock(algorithm: Algorithm, target: Location) -> None:
    state = algorithm.get_state(not_components=["eval_env_runner", f"{LEARNER}/optimizer"])
    Checkpointable.save_to_path(algorithm, target.path, state=state)


def proven_module(checkpoint: Checkpoint, module_id: str) -> Any:
    module = rebuild(checkpoint, module_id, to_act=True)
    prove(checkpoint, module_id, module)
    return module


def own_multi_module(checkpoint: Checkpoint) -> MultiRLModule | None:
    """Returns the user's, whole and proven, as it may pass one module's output to another."""
    saved = checkpoint.folder.need(CONSTRUCTOR, f"{LEARNER}/rl_module")
    if (cls := real(saved["class"], "MultiRLModule class", checkpoint)) is MultiRLModule:
        return None
    args, kwargs = real(saved["ctor_args_and_kwargs"], "MultiRLModule's setting", checkpoint)
    network = made_own(cls(*args, **kwargs), {})
    for key in checkpoint.modules:
        _restore(checkpoint, key, network[key], to_act=True)
    made_own(network)
    for key in checkpoint.modules:
        prove(checkpoint, key, network[key])
    return network


def _restore(checkpoint: Checkpoint, module_id: str, module: RLModule, to_act: bool) -> None:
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
    _restore_attributes(checkpoint, module_id, module, to_act)
    if isinstance(module, torch.nn.Module):
        module.eval()


def _restore_attributes(
    checkpoint: Checkpoint, module_id: str, module: RLModule, to_act: bool
) -> None:
    """Gives a module that is `to_act` a runner's attributes, and any other the Learner's."""
    owners = scopes.of_networks({module_id: module})
    is_declaring = attributes.declared(module)
    if not checkpoint.extras or not (owners or is_declaring):
        return
    links = scopes.network_links({module_id: module})
    acting = runner_state(checkpoint).get("changes") if to_act else None
    if acting and not is_declaring and owners.keys() & acting["objects"].keys():
        put_changes(checkpoint, owners, links, acting)
        return  # without the Learner's file, which is large and may have been left behind
    extras = parsed_extras(schema.LearnerExtras, checkpoint.folder.need("state", LEARNER))
    put_changes(checkpoint, owners, links, extras.get("changes"))
    put_changes(checkpoint, owners, links, acting)
    attributes.put(module, extras["modules"].get(module_id, {}))


class ModuleDetails:
    """The details of an RLModule. If that has no critic, a whole one is built at first use."""

    def __init__(
        self, checkpoint: Checkpoint, module_id: str, module: RLModule, device: Device
    ) -> None:
        self.module, self._critic, self._device = module, module, device
        overrides = fields_of(checkpoint.config.get("algorithm_config_overrides_per_module"))
        config = checkpoint.config | fields_of(overrides.get(module_id))
        self._is_value_trained = trains_value(checkpoint.algorithm, config)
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
        """Takes the module's own inputs, outputs and actions. The actions have no time axis."""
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
        users = None if cls is None or is_stock_distribution(cls) else cls.from_logits
        return probabilities(found[DISTRIBUTION_INPUTS], self.module.action_space, users) | found


def _critic_alone(checkpoint: Checkpoint, module_id: str, acting: RLModule) -> Checkpoint:
    """Returns all that a policy keeps for details that may never be asked for."""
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
        return rebuild(checkpoint, module_id)
    except Misfit:
        saved = checkpoint.modules[module_id]
        if not has_joint_critic(saved):
            raise
    joint = dataclasses.replace(saved, kwargs=saved.kwargs | {"catalog_class": JointCriticCatalog})
    return rebuild(dataclasses.replace(checkpoint, modules={module_id: joint}), module_id)


def has_joint_critic(saved: Module) -> bool:
    """Tells whether it has one MLP over observation and action, as SAC had before Ray 2.55."""
    is_continuous = hasattr(saved.action_space, "low")
    return IS_SPLIT_TODAY and is_continuous and "qf_encoder.net.mlp.0.weight" in saved.weights


def copied(batch: dict[str, Any]) -> dict[str, Any]:
    """Copies a batch, as modules, distributions and connectors may change what they get."""
    return tree.map_structure(lambda x: x.clone() if torch.is_tensor(x) else x, dict(batch))
