"""Turns the old stack's TensorFlow policies into the torch ones that act as they did.

Eager mode saves its arrays without names, and graph mode repeats names. So the settings tell which
layers a policy has, in Keras's order, and each layer takes the first arrays that can be its own.

It converts RLlib's MLP, CNN and LSTM, its network with a model for each part of an observation,
DQN's heads and SAC's models. It refuses `no_final_linear` outside DQN, where torch's value head
takes another layer's output, and an LSTM of TensorFlow 1, whose gates are hard sigmoids. Eager
mode's arrays do not show the latter, so there an LSTM needs `framework="tf2"`.
"""

import re
from typing import Any

import numpy as np
import tree
from gymnasium import spaces

from rllib_ckpt.errors import CheckpointError
from rllib_ckpt.reading.files.records import fields_of, has_users_class, short_name
from rllib_ckpt.reading.releases import roles, setting_names
from rllib_ckpt.reading.releases.view import ALGORITHMS, Checkpoint, Module

Values = dict[str, Any]
Layers = list[tuple[str, str]]  # the name of each in TensorFlow and in torch
_STOCK_POLICY = re.compile(rf"({'|'.join(ALGORITHMS.values())})TF\d?Policy(_eager|_traced)*")
_MODEL: Values = {"fcnet_hiddens": [256, 256], "post_fcnet_hiddens": [], "vf_share_layers": True}
_VECTOR = spaces.Box(0, 1, (1,))
_ADVICE = "Pass unrecorded model settings, or load its arrays with `warm_start(..., rename=...)`."


class NotConverted(CheckpointError):
    """A network has no counterpart in torch. Its `checkpoint` holds the arrays as saved."""

    checkpoint: Checkpoint


def convert(checkpoint: Checkpoint, given: Values) -> None:
    """Gives each policy torch's weights, class and framework, and no optimizer state."""
    modules, converted = checkpoint.modules, {}
    for key, module in modules.items():
        try:
            if checkpoint.stack == "new" or checkpoint.config.get("enable_rl_module_and_learner"):
                raise NotConverted("an RLModule of the new API stack")
            converted[key] = module.weights and _weights(checkpoint, module, given)
        except NotConverted as error:
            problem = f"{checkpoint.folder} is a TensorFlow checkpoint that cannot be converted:"
            error.args, error.checkpoint = (f"{problem} {key} has {error}.", _ADVICE), checkpoint
            raise
    for key, module in modules.items():
        module.weights = module.state["weights"] = converted[key]
        module.state.pop("_optimizer_variables", None)
        name = module.cls if isinstance(module.cls, str) else short_name(module.cls)
        if _STOCK_POLICY.fullmatch(name) and not has_users_class(module.cls):
            module.cls = fields_of(module.state.get("policy_spec"))["policy_class"] = None
    for config in filter(None, [checkpoint.config, *(each.config for each in modules.values())]):
        config["framework_str"] = "torch"
    given.pop("framework_str", None)  # which told what it was
    checkpoint.framework, checkpoint.was_tensorflow = "torch", True


def _weights(checkpoint: Checkpoint, module: Module, given: Values) -> Values:
    saved, config = module.weights, _shown(checkpoint.algorithm, list(module.weights))
    for each in (checkpoint.config, module.config, given):
        config = setting_names.merge(config, each)
    if "0" in saved and not checkpoint.config and "fcnet_hiddens" not in config["model"]:
        raise NotConverted("arrays without names, and no model.fcnet_hiddens to place them by")
    space = module.observation_space or config.get("observation_space")
    actions: Any = module.action_space or config.get("action_space")
    if not isinstance(space, spaces.Space):  # its kind is enough
        space = spaces.Box(0, 1, (1, 1, 1)) if 4 in map(np.ndim, saved.values()) else _VECTOR
    is_flat = all(len(leaf.shape) < 2 for leaf in tree.flatten(space))
    is_raw = config.get("_disable_preprocessor_api") or isinstance(space, spaces.MultiBinary)
    seen = _VECTOR if is_flat and not is_raw else space
    if 0 in map(np.ndim, saved.values()):  # SAC's temperature
        is_apart = isinstance(actions, spaces.Box) and not (is_flat and type(space) is spaces.Box)
        layers = _model(seen, config.get("policy_model_config", {}), "action_model.")
        seen = spaces.Tuple([space, actions]) if is_apart else seen
        for name in ("q_net.", "twin_q_net.")[: 1 + config.get("twin_q", True)]:
            layers += _model(seen, config.get("q_model_config", {}), name)
        return _taken(saved, [*layers, ("log_alpha", "log_alpha")])
    if checkpoint.algorithm == "DQN" or "hiddens" in config:
        return _dqn(saved, config, seen)
    if "0" in saved and config["model"].get("use_lstm") and config.get("framework_str") != "tf2":
        raise NotConverted("an LSTM that may be TensorFlow 1's. If not, pass framework='tf2'")
    return _fit_lstm(_taken(saved, _model(seen, config["model"])), config["model"], actions)


def _shown(algorithm: str | None, names: list[str]) -> Values:
    """Returns the layers that graph mode's names show, for want of settings that tell them."""

    def each(layer: str) -> list[int]:
        return [1] * len({m[1] for n in names if (m := re.search(rf"/({layer}).*/kernel", n))})

    if names[0].isdigit():
        return {"model": {"vf_share_layers": algorithm not in ("PPO", None)}}
    hiddens = each(r"hidden_\d+")
    model: Values = {"fcnet_hiddens": each(r"fc_\d+") + hiddens[:1], "use_lstm": each("lstm")}
    model["vf_share_layers"] = not each("fc_value|conv_value")
    model["free_log_std"] = any(name.endswith("/log_std") for name in names)
    heads = {"hiddens": hiddens, "dueling": len(each(r"dense_?\d*")) > 2} if hiddens else {}
    return {"model": model, **heads}


def _model(space: Any, model: Values, prefix: str = "", end: str = "output") -> Layers:
    """Lists the layers of the model that RLlib picks, up to the `end` of `_path`."""
    model, shape = _MODEL | model, space.shape if isinstance(space, spaces.Box) else ()
    if key := next(filter(model.get, ["custom_model", "use_attention", "no_final_linear"]), None):
        raise NotConverted(f"{key}={model[key]!r}")
    if model.get("use_lstm"):
        layers = _model(space, model | {"use_lstm": False}, prefix, "features")
        return layers + _path("lstm", 1, prefix) + _path("lstm value", 0, prefix)
    if len(shape) not in (1, 3):
        return _parts(space, model, prefix, end)
    kind, depth = "mlp", len(model["fcnet_hiddens"]) + len(model["post_fcnet_hiddens"])
    if len(shape) == 3:
        filters = model.get("conv_filters") or [[1, 1, 1]] * (2 if shape[0] == 10 else 3)
        kind, depth = "cnn", len(filters)
        # There, torch's CNN leaves out an activation, or crops the image.
        if model["post_fcnet_hiddens"] or any(np.less(*each[1:]).any() for each in filters[:-1]):
            raise NotConverted("a CNN with post_fcnet_hiddens, or a stride above its kernel's size")
    has_std = kind == "mlp" and bool(model.get("free_log_std"))
    std = [("log_std", f"{prefix}_append_free_log_std.log_std")] * has_std
    if model["vf_share_layers"]:
        return std + _path(kind, depth, prefix, end) + _path("mlp value", 0, prefix)
    # Keras goes by the distance to the outputs, in which a last layer without weights counts.
    paths = [(_path(kind, depth, prefix, end), has_std or (kind, end) == ("cnn", "features"))]
    paths.append((_path(f"{kind} value", depth, prefix), kind == "cnn"))
    places = {layer: i - len(path) - n for path, n in paths for i, layer in enumerate(path)}
    return std + sorted(places, key=places.__getitem__)


def _path(kind: str, depth: int, prefix: str = "", end: str = "output") -> Layers:
    """Lists hidden layers and an "output". With "features" it has none, and "hidden" is one."""
    (hidden, output), (torch_hidden, torch_output) = roles.TENSORFLOW[kind]
    keras, layers = [hidden.replace("#", str(i + 1)) for i in range(depth - (end == "hidden"))], []
    for i, name in enumerate(keras if end == "features" else [*keras, output]):
        layer = (torch_hidden if i < depth else torch_output).replace("#", str(i))
        is_padded = kind.startswith("cnn") and (i < depth - 1 or layer == "_logits")
        layers.append((name, f"{prefix}{layer}._model.{int(is_padded)}"))
    return layers


def _parts(space: Any, model: Values, prefix: str, end: str) -> Layers:
    """Lists the layers of a ComplexInputNetwork, which has a model for each leaf of the space."""
    own = {k: model.get(k) for k in ("fcnet_hiddens", "conv_filters")} | {"vf_share_layers": False}
    groups: dict[str, Layers] = {"cnns": [], "one_hot": [], "flatten": []}
    for i, leaf in enumerate(tree.flatten(space)):
        is_index = isinstance(leaf, spaces.Discrete | spaces.MultiDiscrete)
        name = "one_hot" if is_index else "cnns" if len(leaf.shape) == 3 else "flatten"
        seen = leaf if name == "cnns" else _VECTOR
        groups[name] += _model(seen, own, f"{prefix}{name}.{i}.", "features")
    own["fcnet_hiddens"] = model["post_fcnet_hiddens"]
    last = _model(_VECTOR, own, f"{prefix}post_fc_stack.", "features")
    last += [] if end == "features" else _path("parts", 0, prefix) + _path("parts value", 0, prefix)
    return [layer for group in groups.values() for layer in group] + last


def _dqn(saved: Values, config: Values, space: Any) -> Values:
    depth, is_dueling = len(config.get("hiddens", [256])), config.get("dueling", True)
    if setting_names.type_in(config.get("exploration_config")) == "ParameterNoise":
        raise NotConverted("the layer norms of ParameterNoise, whose epsilon is not torch's")
    if not depth and (is_dueling or config.get("noisy")):
        raise NotConverted("a dueling or noisy head with hiddens=[]")
    heads = _path("dqn", depth) + _path("dqn value", depth) * is_dueling if depth else []
    heads = [("noisy" if config.get("noisy") else keras, torch) for keras, torch in heads]
    model = config["model"] | {"no_final_linear": False}
    weights = _taken(saved, _model(space, model, end="hidden" if depth else "output") + heads)
    if trunk := [value for name, value in weights.items() if name.startswith("_hidden_layers")]:
        weights["_value_branch._model.0.weight"] = 0 * trunk[-1][None]  # idle, and placed otherwise
    return weights


def _taken(saved: Values, layers: Layers) -> Values:
    """Returns torch's weights. Only a target network, with the same shapes, may be left over."""
    left, weights, shapes = dict(saved), {}, []
    for keras, torch in layers:
        for pattern, name in roles.tensors_of(keras, torch).items():
            key = next((k for k in left if k.isdigit() or re.search(f"{pattern}$", k)), None)
            if key is None:
                raise NotConverted(f"no array for {name} among its {len(saved)}")
            shapes.append(np.shape(value := left.pop(key)))
            weights[name] = roles.from_keras(value) if "kernel" in pattern else np.atleast_1d(value)
    if left and list(map(np.shape, left.values())) != shapes:
        raise NotConverted(f"{len(left)} arrays that fit no layer, such as {next(iter(left))!r}")
    # torch has each model of a ComplexInputNetwork under two names.
    return weights | {re.sub(r"(cnn|one_hot|flatten)s?\.", r"\1_", k): weights[k] for k in weights}


def _fit_lstm(weights: Values, model: Values, actions: Any) -> Values:
    """Adds torch's second bias, and orders an image's features by channel and not by pixel."""
    if (inputs := weights.get("lstm.weight_ih_l0")) is None:
        return weights
    if biases := [value for name, value in weights.items() if name.startswith("_convs.")]:
        size = inputs.shape[1] - bool(model.get("lstm_use_prev_reward"))
        size -= spaces.flatdim(actions) if model.get("lstm_use_prev_action") else 0
        inputs[:, :size] = inputs[:, np.arange(size).reshape(-1, len(biases[-1])).T.ravel()]
    return weights | {"lstm.bias_hh_l0": np.zeros_like(weights["lstm.bias_ih_l0"])}
