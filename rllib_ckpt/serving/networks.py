"""A checkpoint's RLModule or Policy, built by RLlib's own catalogs and given its weights."""

import contextlib
import copy
import importlib
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from gymnasium import spaces
from ray.rllib.algorithms.registry import get_policy_class
from ray.rllib.core.rl_module.apis import InferenceOnlyAPI, TargetNetworkAPI
from ray.rllib.core.rl_module.torch import TorchRLModule
from ray.rllib.models.preprocessors import get_preprocessor
from ray.rllib.utils import exploration

from rllib_ckpt.errors import CheckpointError, UsageError, printable
from rllib_ckpt.reading import eras, inference, settings
from rllib_ckpt.reading.records import Record, lineage, name_of, short_name
from rllib_ckpt.reading.view import Checkpoint, Module
from rllib_ckpt.serving import extras
from rllib_ckpt.serving.classes import is_rllibs, real, refusal
from rllib_ckpt.state.rng import rngs_preserved

# For each algorithm of the old stack, the one whose policy acts for it today.
_ACTS_AS = {name: name for name in ("PPO", "APPO", "IMPALA", "DQN", "SAC", "CQL", "MARWIL")}
_ACTS_AS |= {"BC": "MARWIL", "A2C": "PPO", "A3C": "PPO", "PG": "PPO", "SimpleQ": "PPO"}
# The settings that decide what RLlib's own policies do when they act.
_ACTING = """
    model policy_model_config q_model_config exploration_config twin_q _use_beta_distribution
    hiddens dueling num_atoms noisy sigma0 v_min v_max categorical_distribution_temperature
    lagrangian normalize_actions clip_actions clip_rewards preprocessor_pref observation_filter
    _disable_preprocessor_api _disable_action_flattening
""".split()  # noqa: SIM905
# Text under these names makes RLlib import or look up code.
_CODE_BY_NAME = ("custom_model", "custom_action_dist", "custom_preprocessor")
_ALONE = {"num_gpus": 0, "_fake_gpus": False, "num_env_runners": 0, "worker_index": 0}
# A constant that later releases keep among the weights.
_ADDED_SINCE = "log_std_clip_param_const"


def rebuild_network(
    checkpoint: Any, policy_id: Any = None, trusted: bool = False, to_act: bool = False
) -> Any:
    """The RLModule (new stack) or Policy (old) in a checkpoint, on the CPU, with its weights.

    Args:
        checkpoint: A path, or what `read_checkpoint` returned, whose `trusted` then applies.
        to_act: Leave out what only training needs: the critic of RLlib's own modules, and the
            optimizers of its policies.

    Raises:
        NeedsTrust: It is made of the user's own code, and `trusted` is False.
    """
    if not isinstance(checkpoint, Checkpoint):
        checkpoint = eras.read_checkpoint(checkpoint, trusted=trusted, optimizers=False)
    policy_id = choose(checkpoint, policy_id)
    with rebuilding(checkpoint, f"the network of {policy_id!r}"):
        if checkpoint.stack == "old":
            return _build_policy(checkpoint, policy_id, to_act)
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
        _load_weights(checkpoint, module, weights)
    else:
        module.set_state(weights)
    extras.restore_module(checkpoint, module_id, module)
    if isinstance(module, torch.nn.Module):
        module.eval()


def _build_policy(checkpoint: Checkpoint, policy_id: str, to_act: bool) -> Any:
    saved = checkpoint.modules[policy_id]
    observations, actions = spaces_of(checkpoint, saved)
    cls = _policy_class(checkpoint, saved)
    is_stock = cls is _stock_policy(checkpoint)
    config = _policy_config(checkpoint, saved, everything=not is_stock)
    # A process's first optimizer takes seconds to import its parts. Curiosity's adds to the model.
    if to_act and is_stock and config["exploration_config"].get("type") != "Curiosity":
        cls = type(cls.__name__, (cls,), {"optimizer": lambda self: []})
    if is_preprocessed(saved):
        flatten = get_preprocessor(observations, include_multi_binary=_has_plain_net(saved))
        observations = flatten(observations, config["model"]).observation_space
    if config["model"]["lstm_use_prev_action"]:
        actions = _with_python_sizes(copy.deepcopy(actions))
    policy = cls(observations, actions, config)
    # Compiling a model puts a prefix on its names.
    weights = {key.removeprefix("_orig_mod."): value for key, value in saved.weights.items()}
    if name_of(type(policy).set_weights).startswith(("ray.", "rllib_ckpt.")):
        _load_weights(checkpoint, policy.model, weights)
    else:
        policy.set_weights(weights)
    extras.restore_policy(saved, policy)
    policy.global_timestep = int(saved.state.get("global_timestep", 0))
    return policy


def is_preprocessed(saved: Module) -> bool:
    if saved.connectors:
        return "ObsPreprocessorConnector" in saved.connectors
    config = saved.config
    return not config.get("_disable_preprocessor_api") and bool(config.get("preprocessor_pref", 1))


def _has_plain_net(saved: Module) -> bool:
    """Some releases made a Box of a MultiBinary observation, which gave it this kind of net."""
    return any("_hidden_layers." in key and "flatten" not in key for key in saved.weights)


def _with_python_sizes(space: Any) -> Any:
    """RLlib adds these up to the size of its LSTM, and today's torch refuses a numpy integer."""
    if isinstance(space, spaces.Discrete):
        space.n = int(space.n)  # type: ignore[assignment]
    elif isinstance(space, spaces.MultiDiscrete):
        space.nvec = space.nvec.astype(object)
    elif isinstance(space, spaces.Dict | spaces.Tuple):
        for part in space.values() if isinstance(space, spaces.Dict) else space:
            _with_python_sizes(part)
    return space


def spaces_of(checkpoint: Checkpoint, saved: Module) -> tuple[Any, Any]:
    if saved.observation_space is None or saved.action_space is None:
        raise UsageError(
            f"{printable(checkpoint.folder.location)} does not hold the env's spaces. Pass "
            "config={'observation_space': ..., 'action_space': ...}."
        )
    return real((saved.observation_space, saved.action_space), "space", checkpoint)


def _stock_policy(checkpoint: Checkpoint) -> Any:
    name = _ACTS_AS.get(checkpoint.algorithm or "")
    return name and get_policy_class(f"{name.replace('IMPALA', 'Impala')}TorchPolicy")


def _policy_class(checkpoint: Checkpoint, saved: Module) -> Any:
    cls = saved.config.get("policy_class") or saved.cls
    if isinstance(cls, type):
        return cls
    advice = ", or pass a class that acts like it: config={'policy_class': ...}"
    # A class of Ray 1.x cannot be rebuilt on any terms, since its bases are gone.
    if isinstance(cls, Record) and checkpoint.era != "single file":
        # Ours that add only a mixin to a stock class are saved by name, and all others by value.
        theirs = [name for name in lineage(cls) if not name.startswith("rllib_ckpt.")]
        if theirs and not is_rllibs(theirs[0]):
            raise refusal(theirs[0], "policy class", checkpoint, advice)
    name = cls if isinstance(cls, str) or cls is None else short_name(cls)
    if (stock := _stock_policy(checkpoint)) is None:
        raise CheckpointError(
            printable(
                f"{checkpoint.folder.location} holds a {name}, which today's RLlib lacks. "
                f"Serve it with the release that wrote it{advice}."
            )
        )
    if name and name != stock.__name__:
        checkpoint.assumed.append(f"its policy_class {name} is assumed to act as {stock.__name__}")
    return stock


def _policy_config(checkpoint: Checkpoint, saved: Module, everything: bool) -> dict[str, Any]:
    """Today's defaults under the saved settings. The user's own policy may read any of them."""
    algorithm = _ACTS_AS.get(checkpoint.algorithm or "", "PPO")
    package = importlib.import_module(f"ray.rllib.algorithms.{algorithm.lower()}")
    defaults = getattr(package, f"{algorithm}Config")().api_stack(
        enable_rl_module_and_learner=False, enable_env_runner_and_connector_v2=False
    )
    config = defaults.to_dict()
    if checkpoint.algorithm not in (algorithm, "BC") and not saved.connectors:
        shown = inference.infer(None, saved)["model"]  # PPO's default is not theirs
        config["model"]["vf_share_layers"] = shown["vf_share_layers"]
    acting = {key: saved.config[key] for key in _ACTING if key in saved.config}
    if acting.get("exploration_config"):
        acting["exploration_config"] = _exploration(checkpoint, acting["exploration_config"])
    else:
        acting.pop("exploration_config", None)
    _refuse_code_by_name(checkpoint, acting)
    if everything:
        others = {k: v for k, v in saved.config.items() if k not in _ACTING}
        config |= {k: v for k, v in others.items() if not isinstance(v, Record)}
    config = settings.merge(config, copy.deepcopy(real(acting, "setting", checkpoint)))
    for key in ("_disable_preprocessor_api", "_disable_action_flattening"):
        config["model"][key] = config[key]
    return config | _ALONE | {"in_evaluation": True, "callbacks": None}


def _exploration(checkpoint: Checkpoint, config: Any) -> Any:
    """With classes in place of names, from which RLlib would import anything."""
    if not isinstance(config, dict):
        raise CheckpointError(f"exploration_config is {printable(repr(config))}, not a dict.")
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


def _refuse_code_by_name(checkpoint: Checkpoint, config: dict[str, Any]) -> None:
    for key, value in config.items():
        if key in _CODE_BY_NAME and value and not isinstance(value, type | Record):
            if not checkpoint.folder.trusted:
                raise refusal(repr(value), key, checkpoint)
        elif isinstance(value, dict):
            _refuse_code_by_name(checkpoint, value)


def _load_weights(checkpoint: Checkpoint, network: Any, weights: dict[str, Any]) -> None:
    """All of them and no others, unlike RLlib."""
    built = network.state_dict()
    weights = {k: v for k, v in built.items() if k.endswith(_ADDED_SINCE)} | weights
    problems = [f"{key} is not in the checkpoint" for key in built if key not in weights]
    problems += [f"{key} is not in the network" for key in weights if key not in built]
    tensors = {key: value for key, value in built.items() if torch.is_tensor(value)}
    for key in tensors.keys() & weights.keys():
        value = weights[key]
        weights[key] = value if torch.is_tensor(value) else torch.tensor(np.asarray(value))
        if not torch.nn.parameter.is_lazy(built[key]) and weights[key].shape != built[key].shape:
            shapes = tuple(weights[key].shape), tuple(built[key].shape)
            problems.append("{} is {} in the checkpoint and {} in the network".format(key, *shapes))
    if problems:
        more = f", and {len(problems) - 3} more" * (len(problems) > 3)
        raise CheckpointError(
            printable(
                f"The weights in {checkpoint.folder.location} do not fit the network that its "
                f"config gives: {'; '.join(sorted(problems)[:3])}{more}. "
                "Pass the model settings that it was trained with as config={...}."
            )
        )
    network.load_state_dict(weights)
