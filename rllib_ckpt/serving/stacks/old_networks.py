"""An old-stack Policy of any release, as today's class with today's config, and its details."""

import copy
import functools
import importlib
import pkgutil
from collections.abc import Mapping
from typing import Any

import torch
import tree
from gymnasium import spaces
from ray.rllib.algorithms.algorithm import Algorithm
from ray.rllib.algorithms.registry import get_policy_class
from ray.rllib.algorithms.sac.sac_torch_model import SACTorchModel
from ray.rllib.models.preprocessors import get_preprocessor
from ray.rllib.policy import Policy
from ray.rllib.policy.sample_batch import SampleBatch
from ray.rllib.utils import exploration
from ray.rllib.utils.exploration import SoftQ
from ray.tune.registry import RLLIB_ACTION_DIST, RLLIB_MODEL, _global_registry

from rllib_ckpt import schema
from rllib_ckpt.errors import CheckpointError, UsageError, explained
from rllib_ckpt.reading.files.records import Record, fields_of, lineage, name_of, short_name
from rllib_ckpt.reading.releases import setting_names
from rllib_ckpt.reading.releases.stacks import old_inference
from rllib_ckpt.reading.releases.view import Checkpoint, Module
from rllib_ckpt.rllib import layout
from rllib_ckpt.rllib.networks import probe
from rllib_ckpt.rllib.ray_internals import compat
from rllib_ckpt.rllib.ray_types import StateDict
from rllib_ckpt.rllib.user_state import scopes
from rllib_ckpt.serving import ops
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
    spaces_of,
)
from rllib_ckpt.serving.spares import made_once
from rllib_ckpt.serving.stock_classes import NeedsTrust, is_rllibs, real, refusal, vetted_example
from rllib_ckpt.state import attributes
from rllib_ckpt.state.origins import is_ours, is_stock
from rllib_ckpt.storage import commit
from rllib_ckpt.storage.files import Sink
from rllib_ckpt.storage.location import Location
from rllib_ckpt.storage.names import KEY

# For each algorithm of the old stack, the one whose policy acts for it today.
_ACTS_AS = {name: name for name in ("PPO", "APPO", "IMPALA", "DQN", "SAC", "CQL", "MARWIL")}
_ACTS_AS |= {"BC": "MARWIL", "A2C": "PPO", "A3C": "PPO", "PG": "PPO", "SimpleQ": "PPO"}
# RLlib's own policies that are gone or renamed, and acted as those do.
_EARLIER_NAMES = [f"{name}TorchPolicy" for name in ("A3C", "PG", "SimpleQ", "VTrace", "AsyncPPO")]
# The settings that decide what RLlib's own policies do when they act.
_ACTING = """
    model policy_model_config q_model_config exploration_config twin_q _use_beta_distribution
    hiddens dueling num_atoms noisy sigma0 v_min v_max categorical_distribution_temperature
    lagrangian normalize_actions clip_actions clip_rewards preprocessor_pref observation_filter
    _disable_preprocessor_api _disable_action_flattening
""".split()  # noqa: SIM905
# Text under these names makes RLlib import code, or look it up in this part of Tune's registry.
_CODE_BY_NAME = {"custom_model": RLLIB_MODEL, "custom_action_dist": RLLIB_ACTION_DIST}
_CURIOSITY = "_curiosity_"  # the prefix of the nets that this exploration adds to a model
_ALONE = {"num_gpus": 0, "_fake_gpus": False, "num_env_runners": 0, "worker_index": 0}
FETCHES = (SampleBatch.ACTION_DIST_INPUTS, SampleBatch.VF_PREDS, Q_VALUES)


def configure(checkpoint: Checkpoint, given: dict[str, Any]) -> None:
    """Does nothing, as they are merged into each policy's config already."""


def rebuild(checkpoint: Checkpoint, policy_id: str, to_act: bool = False) -> Policy:
    with building(checkpoint, policy_id):
        return _build(checkpoint, checkpoint.modules[policy_id], to_act)


def torch_network(policy: Policy) -> torch.nn.Module:
    return policy.model


def prove(checkpoint: Checkpoint, policy_id: str, acting: Any = None) -> None:
    if recorded := recorded_probe(checkpoint, policy_id):
        policy = rebuild(checkpoint, policy_id, to_act=True) if acting is None else acting
        refuse_differences(probe.replay(policy.model, recorded, policy_id))


def write(algorithm: Algorithm, sink: Sink, state: StateDict) -> None:
    """Writes all policies, also those that `checkpoint_trainable_policies_only` leaves out."""
    worker, policies = algorithm.env_runner, dict(state["worker"]["policy_states"])
    with compat.all_policies_loaded(worker):
        for policy_id in state["worker"]["policy_ids"]:
            if policy_id not in policies:
                policies[policy_id] = worker.policy_map[policy_id].get_state()
    layout.write_policies(sink, {**state, "worker": {**state["worker"], "policy_states": policies}})


def write_stock(algorithm: Algorithm, target: Location) -> None:
    """Gathers the state itself, as stock's own `__getstate__` would flush the filters."""
    worker = algorithm.env_runner
    state = {
        "algorithm_class": type(algorithm),
        "config": algorithm.config.get_state(),
        "counters": dict(algorithm._counters),
        "training_iteration": algorithm.iteration,
        "worker": {
            "policy_ids": list(worker.policy_map.keys()),
            "policy_states": {},
            "policy_mapping_fn": worker.policy_mapping_fn,
            "is_policy_to_train": worker.is_policy_to_train,
            "filters": worker.get_filters(flush_after=False),
        },
    }
    with commit.replacing(target, durable=False) as draft:
        write(algorithm, draft, state)


def _build(checkpoint: Checkpoint, saved: Module, to_act: bool) -> Policy:
    observations, actions = spaces_of(checkpoint, saved)
    cls = _policy_class(checkpoint, saved)
    is_default = cls is _stock_policy(checkpoint)
    config = _policy_config(checkpoint, saved, to_act, everything=not is_default)
    if to_act and is_default:
        cls = _without_optimizer(cls)
    if is_preprocessed(saved):
        # Some releases made a Box of a MultiBinary observation, which gave it a plain net.
        is_plain = any("_hidden_layers." in key and "flatten" not in key for key in saved.weights)
        flatten = get_preprocessor(observations, include_multi_binary=is_plain)
        observations = flatten(observations, config["model"]).observation_space
    if config["model"]["lstm_use_prev_action"]:
        actions = with_python_sizes(copy.deepcopy(actions))
    given = observations, actions, config
    # Compiling a model puts a prefix on its names.
    weights = {key.removeprefix("_orig_mod."): value for key, value in saved.weights.items()}
    if config["exploration_config"].get("type") != "Curiosity":
        weights = {key: value for key, value in weights.items() if not key.startswith(_CURIOSITY)}
    policy = made_once((cls, given), lambda _: made_own(cls(*given), weights))
    if getattr(policy, "model", None) is None:  # a heuristic, whose weights can be anything
        if saved.weights:
            policy.set_weights(saved.state["weights"])
    elif is_stock(type(policy).set_weights) or is_ours(type(policy).set_weights):
        fill(checkpoint, policy.model, weights)
    else:
        policy.set_weights(weights)
    _restore_attributes(checkpoint, saved, policy)
    policy.global_timestep = int(saved.state.get("global_timestep", 0))
    return made_own(policy)


@functools.cache
def _without_optimizer(cls: type) -> type:
    """Spares the seconds that a process's first optimizer takes to import its parts."""
    return type(cls.__name__, (cls,), {"__module__": __name__, "optimizer": lambda self: []})


def _restore_attributes(checkpoint: Checkpoint, saved: Module, policy: Policy) -> None:
    scope = scopes.of_policy(policy)
    model = getattr(policy, "model", None)
    is_declaring = attributes.declared(policy) or attributes.declared(model)
    if KEY in saved.state and (scope.owners or is_declaring):
        extras = parsed_extras(schema.PolicyExtras, saved.state)
        put_changes(checkpoint, scope.owners, dict(scope.links()), extras.get("changes"))
        attributes.put(policy, {name: extras["kept"][name] for name in attributes.declared(policy)})
        attributes.put(model, extras["parts"].get("model", {}))


def learned_by_policy(saved: Module) -> schema.Attributes:
    """Returns what a policy has learned outside RLlib's state, unless stock RLlib saved it."""
    return parsed_extras(schema.PolicyExtras, saved.state)["kept"] if KEY in saved.state else {}


def is_preprocessed(saved: Module) -> bool:
    if saved.connectors:
        return "ObsPreprocessorConnector" in saved.connectors
    config = saved.config
    return not config.get("_disable_preprocessor_api") and bool(config.get("preprocessor_pref", 1))


def with_python_sizes(space: spaces.Space) -> Any:
    """Gives it Python's integers: RLlib adds them up for its LSTM, and torch refuses numpy's."""
    if isinstance(space, spaces.Discrete):
        space.n = int(space.n)  # type: ignore[assignment]
    elif isinstance(space, spaces.MultiDiscrete):
        space.nvec = space.nvec.astype(object)
    elif isinstance(space, spaces.Dict | spaces.Tuple):
        for part in tree.flatten(space.spaces):
            with_python_sizes(part)
    return space


def _stock_policy(checkpoint: Checkpoint) -> Any:
    # Without a known algorithm, TensorFlow's arrays have been read as a policy gradient's network.
    is_plain = (
        checkpoint.was_tensorflow or checkpoint.config.get("policy_class") == "PPOTorchPolicy"
    )
    name = _ACTS_AS.get(checkpoint.algorithm or "PPO" * is_plain)
    return name and get_policy_class(f"{name.replace('IMPALA', 'Impala')}TorchPolicy")


def _policy_class(checkpoint: Checkpoint, saved: Module) -> Any:
    cls = saved.config.get("policy_class") or saved.cls
    if isinstance(cls, type):
        return cls
    if isinstance(cls, Record) and cls.is_reference and (vetted := vetted_example(cls.name)):
        return vetted
    advice = ", or pass a class that acts like it: config={'policy_class': ...}"
    # A class of Ray 1.x cannot be rebuilt on any terms, since its bases are gone.
    if isinstance(cls, Record) and checkpoint.era != "single file":
        # Ours that add only a mixin to a stock class are saved by name, and all others by value.
        theirs = [name for name in lineage(cls) if not is_ours(name)]
        if theirs and not is_rllibs(theirs[0]):
            raise refusal(theirs[0], "policy class", checkpoint, advice)
    name = cls if isinstance(cls, str) or cls is None else short_name(cls)
    if name is None and checkpoint.algorithm is None and not checkpoint.was_tensorflow:
        raise CheckpointError(
            f"{checkpoint.folder} does not tell its algorithm. Pass a policy class that acts like "
            "it: config={'policy_class': ...}."
        )
    if (stock := _stock_policy(checkpoint)) is None:
        raise CheckpointError(
            f"{checkpoint.folder} holds a {name}, which today's RLlib lacks. "
            f"Serve it with the release that wrote it{advice}."
        )
    if name and name not in (stock.__name__, *_EARLIER_NAMES):
        checkpoint.assumed.append(f"policy_class ({stock.__name__!r}, if {name} acts as that does)")
    return stock


def _policy_config(
    checkpoint: Checkpoint, saved: Module, to_act: bool, everything: bool
) -> dict[str, Any]:
    """Lays the saved settings over today's defaults. The user's own policy may read any of them."""
    algorithm = _ACTS_AS.get(checkpoint.algorithm or "", "PPO")
    package = importlib.import_module(f"ray.rllib.algorithms.{algorithm.lower()}")
    defaults = getattr(package, f"{algorithm}Config")().api_stack(
        enable_rl_module_and_learner=False, enable_env_runner_and_connector_v2=False
    )
    config = defaults.to_dict()
    if checkpoint.algorithm not in (algorithm, "BC") and not saved.connectors:
        shown = old_inference.infer(None, saved)["model"]  # PPO's default is not theirs
        config["model"]["vf_share_layers"] = shown["vf_share_layers"]
    acting = {key: saved.config[key] for key in _ACTING if key in saved.config}
    if saved_exploration := acting.pop("exploration_config", None):
        explores = _exploration(checkpoint, saved_exploration)
        # Curiosity only adds to rewards, and leaves the actions to the exploration within it.
        if to_act and explores.get("type") == "Curiosity":
            explores = explores.get("sub_exploration") or {"type": "StochasticSampling"}
        acting["exploration_config"] = explores
    if cls := _recorded_model(checkpoint, saved):
        acting["model"] = acting["model"] | {"custom_model": cls}
    _check_code_by_name(checkpoint, acting)
    if everything:
        others = {k: v for k, v in saved.config.items() if k not in _ACTING}
        config |= {k: v for k, v in others.items() if not isinstance(v, Record)}
    config = setting_names.merge(config, copy.deepcopy(real(acting, "setting", checkpoint)))
    for key in ("_disable_preprocessor_api", "_disable_action_flattening"):
        config["model"][key] = config[key]
    return config | _ALONE | {"in_evaluation": True, "callbacks": None}


def _exploration(checkpoint: Checkpoint, config: Any) -> Any:
    """Refuses all names but RLlib's own unless trusted, as RLlib would import anything."""
    if not isinstance(config, dict):
        raise CheckpointError(f"exploration_config is {config!r}, not a dict.")
    config = dict(config)
    if isinstance(kind := config.get("type"), str | Record):
        name = kind if isinstance(kind, str) else kind.name
        short = name.rpartition(".")[2]
        if short in exploration.__all__ and (name == short or is_rllibs(name)):
            config["type"] = short
        elif not checkpoint.folder.trusted:
            raise refusal(name, "exploration", checkpoint)
    for key, value in config.items():
        if key == "sub_exploration" and value:
            config[key] = _exploration(checkpoint, value)
        by_name = key.endswith("_schedule") and isinstance(value, str | dict)
        if by_name and not checkpoint.folder.trusted:
            raise refusal(repr(value), f"exploration's {key}", checkpoint)
    return config


def _recorded_model(checkpoint: Checkpoint, saved: Module) -> type | None:
    """Imports the class that the run had registered under a name which this process lacks."""
    key = "custom_model"
    name = unregistered(fields_of(saved.config.get("model"))).get(key)
    if name is None or KEY not in saved.state:
        return None
    extras = schema.parse(schema.PolicyExtras, saved.state[KEY], "A network's state")
    if (path := extras.get("registered", {}).get(name)) is None:
        return None
    if not checkpoint.folder.trusted:
        raise refusal(path, key, checkpoint)
    problem = f"{checkpoint.folder} uses {path} as its {key}, which does not import"
    with explained(problem, how_to_register(key, name)):
        return pkgutil.resolve_name(path)


def _check_code_by_name(checkpoint: Checkpoint, config: dict[str, Any]) -> None:
    for key, value in config.items():
        if key == "custom_preprocessor" and value:
            # Today's RLlib would ignore it, and act on observations that were never seen.
            name = value if isinstance(value, str) else name_of(value)
            raise CheckpointError(
                f"{checkpoint.folder} uses {name!r} as its custom_preprocessor, and today's RLlib "
                f"has removed `ModelCatalog.register_custom_preprocessor({name!r}, ...)`. Serve it "
                "with the release that wrote it, or apply the preprocessor to each observation "
                "yourself and pass config={'model': {'custom_preprocessor': None}}."
            )
        if key in _CODE_BY_NAME and value and not isinstance(value, type | Record):
            _check_registered(checkpoint, key, value)
        elif isinstance(value, dict):
            _check_code_by_name(checkpoint, value)


def unregistered(model: Mapping[str, Any]) -> dict[str, str]:
    """Returns the model's settings that give a name which is not registered in this process."""
    names = {key: name for key in _CODE_BY_NAME if isinstance(name := model.get(key), str) and name}
    return {
        key: name
        for key, name in names.items()
        if not (key == "custom_model" and "." in name)  # which RLlib imports
        if not _global_registry.contains(_CODE_BY_NAME[key], name)
    }


def how_to_register(key: str, name: object) -> str:
    return f"Call `ModelCatalog.register_{key}({name!r}, YourClass)` first, as training did."


def _check_registered(checkpoint: Checkpoint, key: str, name: object) -> None:
    is_missing, advice = unregistered({key: name}), how_to_register(key, name)
    if not checkpoint.folder.trusted:
        error = refusal(repr(name), key, checkpoint)
        raise NeedsTrust(f"{error} {advice}") if is_missing else error
    if is_missing:
        raise UsageError(
            f"{checkpoint.folder} uses {name!r} as its {key}, which is not registered in this "
            f"process. {advice} The command line cannot, so use the Python functions."
        )


class PolicyDetails:
    def __init__(self, checkpoint: Checkpoint, policy_id: str, policy: Policy) -> None:
        self.policy, self._acts_on_q = policy, checkpoint.algorithm == "SimpleQ"
        self._model = getattr(policy, "model", None)
        is_trained = trains_value(checkpoint.algorithm, checkpoint.modules[policy_id].config)
        # RLlib's pattern for a centralised critic trains that in place of `value_function`.
        self._has_value = is_trained and not hasattr(self._model, "central_value_function")

    def of(self, obs: Any, fetches: Tensors, actions: Any) -> Tensors:
        """Takes the model's observations, and the policy's extra fetches and actions."""
        policy, found = self.policy, {}
        logits = fetches.get(SampleBatch.ACTION_DIST_INPUTS)
        if logits is not None:
            users = None
            if policy.dist_class is not None and not is_stock_distribution(policy.dist_class):
                users = functools.partial(policy.dist_class, model=self._model)
            found = probabilities(logits, policy.action_space, users)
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
