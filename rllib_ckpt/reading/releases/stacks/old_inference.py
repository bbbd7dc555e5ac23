"""Infers the algorithm and the settings of old-stack policies, for want of a saved config.

The weights tell the layers, but not activations, strides, action scaling or DQN's `v_min` and
`v_max`. Actions depend on those, so the caller has to pass them.
"""

import string
from typing import Any

import numpy as np
from gymnasium import spaces

from rllib_ckpt.reading.files.records import fields_of
from rllib_ckpt.reading.releases import setting_names
from rllib_ckpt.reading.releases.view import ALGORITHMS, Checkpoint, Module

_Weights = dict[str, Any]
# Training statistics that tell their algorithm. The first one found applies.
_TELLING_STATS = {
    "cur_kl_coeff": "PPO",
    "mean_IS": "APPO",
    "var_gnorm": "IMPALA",
    "policy_entropy": "A2C",
}
_HIDDEN = "_hidden_layers."  # followed by a number
_BIASES = "._model.0.bias", ".b"  # of a plain layer, and of a noisy one
_PPO_SETTINGS = {"clip_param", "vf_clip_param", "kl_coeff", "kl_target"}


def fill_in(checkpoint: Checkpoint, given: dict[str, Any], is_before_ray_1_5: bool) -> None:
    """Gives it the algorithm and the config that it lacks, and notes what remains `assumed`."""
    name = checkpoint.algorithm = checkpoint.algorithm or _likely_algorithm(checkpoint)
    # The defaults that have changed since. Actions were clipped, and not scaled.
    earlier = {"normalize_actions": name in ("SAC", "CQL"), "clip_actions": True}
    earlier = earlier if is_before_ray_1_5 else {}
    if not checkpoint.config:  # up to Ray 1.10, unless Tune has left a params.json
        inferred: dict[str, Any] = {}
        unknown: dict[str, object] = {}
        for module in checkpoint.modules.values():
            shown = infer(name, module)
            inferred = inferred or shown
            module.config = setting_names.merge(shown, module.config)  # a policy's own are saved
            known = _dotted(module.config) | _dotted(given)
            unknown |= {k: v for k, v in _unknown(name, module).items() if k not in known}
        checkpoint.config = {"framework_str": "torch", **inferred}
        checkpoint.assumed += [f"{k} (by default {earlier.get(k, v)})" for k, v in unknown.items()]
    checkpoint.config = earlier | checkpoint.config


def _likely_algorithm(checkpoint: Checkpoint) -> str | None:
    """Guesses where no class tells. A policy class of None stands for the algorithm's default."""
    config = checkpoint.config
    if config and checkpoint.era != "single file":
        return None
    for key, module in checkpoint.modules.items():
        stats = learner_stats(checkpoint, key)
        if "log_alpha" in module.weights:
            return "SAC"
        if "mean_q" in stats or _part(module.weights, "advantage_module"):
            return "DQN"
        if telling := [name for stat, name in _TELLING_STATS.items() if stat in stats]:
            return telling[0]
    # Tune and RLlib start the name of a trial's folder with it, as in PPO_CartPole-v0_0.
    home = checkpoint.folder.source.home
    for folder in (home, home.parent):
        first, separator, _ = folder.name.partition("_")
        name = first.removesuffix("Trainer").replace("Impala", "IMPALA")
        if separator and name in ALGORITHMS:
            return name
    # The config may hold the few settings that the user gave to Tune.
    if "vtrace" in config:
        return "APPO" if "clip_param" in config else "IMPALA"
    return "PPO" if config.keys() & _PPO_SETTINGS else None


def learner_stats(checkpoint: Checkpoint, policy_id: str) -> dict[str, Any]:
    """Returns the last training statistics, which only Ray 1.x kept in its state."""
    info = checkpoint.state.get("train_exec_impl", {}).get("info") or {}
    stats = fields_of(fields_of(info.get("learner")).get(policy_id))
    return stats.get("learner_stats", stats)  # some optimizers left that level out


def _dotted(config: dict[str, Any], prefix: str = "") -> dict[str, Any]:
    flat: dict[str, Any] = {}
    for key, value in config.items():
        nested = isinstance(value, dict) and not prefix
        flat |= _dotted(value, f"{key}.") if nested else {f"{prefix}{key}": value}
    return flat


def infer(name: str | None, module: Module) -> dict[str, Any]:
    """Returns the settings that `module`, a policy of the algorithm `name`, must have had."""
    filtered = {"observation_filter": "MeanStdFilter"} if module.filter else {}
    return _networks(name, module) | filtered


def _networks(name: str | None, module: Module) -> dict[str, Any]:
    weights = module.weights
    rates = [saved["param_groups"][0]["lr"] for saved in module.optimizers.values()]
    if name in ("SAC", "CQL"):
        config: dict[str, Any] = {
            "policy_model_config": _layers(_part(weights, "action_model")),
            "q_model_config": _layers(_part(weights, "q_net")),
            "twin_q": bool(_part(weights, "twin_q_net")),
        }
        if len(rates) >= 3:
            roles = {"actor": rates[0], "critic": rates[1], "entropy": rates[-1]}
            config["optimization"] = {f"{role}_learning_rate": lr for role, lr in roles.items()}
        return config
    config = {"model": _layers(weights) | _lstm(module)} | ({"lr": rates[0]} if rates else {})
    if name == "DQN":
        return config | _q_heads(module)
    config["model"]["vf_share_layers"] = not any("_value_branch_separate" in k for k in weights)
    if "_append_free_log_std.log_std" in weights:
        config["model"]["free_log_std"] = True
    return config


def _unknown(name: str | None, module: Module) -> dict[str, str]:
    """Returns the default of each setting that decides actions and leaves no trace in weights."""
    found = {}
    if name in ("SAC", "CQL"):
        found["policy_model_config.fcnet_activation"] = "relu"
    elif _part(module.weights, "_convs"):
        found["model.conv_activation"] = "relu"
        found["model.conv_filters"] = "None, for RLlib's own of this image size"
    else:
        found["model.fcnet_activation"] = "tanh"
    if not isinstance(module.action_space, spaces.Discrete | spaces.MultiDiscrete):
        found["normalize_actions"] = "True"
    if _extra_lstm_inputs(module) == (1, 1):  # one more input could be either
        found |= dict.fromkeys(
            ("model.lstm_use_prev_action", "model.lstm_use_prev_reward"), "False"
        )
    if name == "DQN" and _q_heads(module).get("num_atoms", 1) > 1:
        found |= {"v_min": "-10", "v_max": "10"}
    return found


def _part(weights: _Weights, name: str) -> _Weights:
    return {k.removeprefix(f"{name}."): v for k, v in weights.items() if k.startswith(f"{name}.")}


def _widths(weights: _Weights, layer: str) -> list[int]:
    """Returns the output sizes of the layers called `layer`, which may be numbered, in order."""
    layers = {
        key.removesuffix(b): v for key, v in weights.items() for b in _BIASES if key.endswith(b)
    }
    return [len(bias) for name, bias in layers.items() if name.rstrip(string.digits) == layer]


def _layers(weights: _Weights) -> dict[str, Any]:
    if _part(weights, "_convs"):
        dense = [v for k, v in weights.items() if k.startswith("_convs.") and v.ndim == 2]
        return {"post_fcnet_hiddens": [len(weight) for weight in dense]}
    return {"fcnet_hiddens": _widths(weights, _HIDDEN)}


def _lstm(module: Module) -> dict[str, Any]:
    if "lstm.weight_ih_l0" not in module.weights:
        return {}
    config = {"use_lstm": True, "lstm_cell_size": module.weights["lstm.weight_hh_l0"].shape[1]}
    if sizes := _extra_lstm_inputs(module):
        extra, action = sizes
        config["lstm_use_prev_action"] = extra >= action
        config["lstm_use_prev_reward"] = extra not in (0, action)
    return config


def _extra_lstm_inputs(module: Module) -> tuple[int, int] | None:
    """Returns how many inputs an LSTM has besides the last layer's, and the size of an action."""
    widths = _widths(module.weights, _HIDDEN)
    if "lstm.weight_ih_l0" not in module.weights or not widths or module.action_space is None:
        return None
    extra = module.weights["lstm.weight_ih_l0"].shape[1] - widths[-1]
    return extra, int(np.prod(spaces.flatdim(module.action_space)))


def _q_heads(module: Module) -> dict[str, Any]:
    weights = module.weights
    config: dict[str, Any] = {
        "hiddens": _widths(weights, "advantage_module.dueling_A_"),
        "dueling": bool(_part(weights, "value_module")),
        "noisy": any(key.endswith(".sigma_w") for key in weights),
    }
    outputs = _widths(weights, "advantage_module.A")
    if outputs and module.action_space is not None:
        config["num_atoms"] = outputs[0] // int(module.action_space.n)
    return config
