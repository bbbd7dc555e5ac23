"""The one table of what each layer of RLlib's own networks does, under the names of both stacks.

A network is a few paths of layers, each from the observation to one output. A tensor's role is its
path, its place on that path, and its name in the layer. A shared layer has a role on each path.
So a shared encoder goes into both of a target's, and a target's shared one gets the actor's.
"""

import re
from collections.abc import Mapping, Sequence
from typing import Literal, NamedTuple

import numpy as np
import torch

Shape = tuple[int, ...]
Shapes = Mapping[str, Shape]  # by the names of a `state_dict()`
Path = Literal["actor", "critic", "q", "twin_q"]


class Role(NamedTuple):
    path: Path
    place: str  # "0", "1" and so on for hidden layers, or else "lstm" or "output"
    tensor: str


class Part(NamedTuple):
    paths: tuple[Path, ...]
    kind: Literal["trunk", "lstm", "head"]
    old: list[str]  # the names of its layers on the old stack, where # stands for any number
    new: list[str]


def _slim(*layers: str) -> list[str]:
    return [f"{layer}._model.#" for layer in layers]


def _old_trunk(prefix: str = "") -> list[str]:
    return _slim(f"{prefix}_hidden_layers.#", f"{prefix}_convs.#")


def _old_logits(prefix: str = "") -> list[str]:
    return _slim(f"{prefix}_logits", f"{prefix}_logits_branch", f"{prefix}logits_layer")


def _nets(*owners: str) -> list[str]:
    nets = [f"{owner}{part}.net" for owner in owners for part in ("", ".tokenizer")]
    return [f"{net}.{layer}" for net in nets for layer in ("mlp.#", "0.cnn.#")]


_SHARED = "encoder.encoder", "encoder", "_encoder"
_ACTOR, _CRITIC = ("encoder.actor_encoder", "pi_encoder"), "encoder.critic_encoder"
_BOTH: tuple[Path, ...] = ("actor", "critic")

# In the order in which data flows. DQN's advantages count as the actor's output.
TABLE = [
    Part(_BOTH, "trunk", _old_trunk() + _old_trunk("flatten.0."), _nets(*_SHARED)),
    Part(_BOTH, "trunk", _old_trunk("post_fc_stack."), []),
    Part(_BOTH, "lstm", ["lstm"], [f"{each}.lstm" for each in _SHARED]),
    Part(("actor",), "trunk", _old_trunk("action_model."), _nets(*_ACTOR)),
    Part(("actor",), "lstm", [], [f"{each}.lstm" for each in _ACTOR]),
    Part(("actor",), "head", _slim("advantage_module.dueling_A_#"), []),
    Part(("actor",), "head", _slim("advantage_module.A"), _nets("af")),
    Part(("actor",), "head", _old_logits() + _old_logits("action_model."), _nets("pi", "_pi_head")),
    Part(("critic",), "trunk", _slim("_value_branch_separate.#"), _nets(_CRITIC)),
    Part(("critic",), "lstm", [], [f"{_CRITIC}.lstm"]),
    Part(("critic",), "head", _slim("value_module.dueling_V_#"), []),
    Part(("critic",), "head", _slim("_value_branch", "value_layer", "value_module.V"), _nets("vf")),
    Part(("q",), "trunk", _old_trunk("q_net."), _nets("qf_encoder")),
    Part(("q",), "head", _old_logits("q_net."), _nets("qf")),
    Part(("twin_q",), "trunk", _old_trunk("twin_q_net."), _nets("qf_twin_encoder")),
    Part(("twin_q",), "head", _old_logits("twin_q_net."), _nets("qf_twin")),
]
# A path's hidden layers and its output, in TensorFlow (which counts from 1) and on the old stack.
TENSORFLOW = {
    "mlp": (("fc_#", "fc_out"), ("_hidden_layers.#", "_logits")),
    "mlp value": (("fc_value_#", "value_out"), ("_value_branch_separate.#", "_value_branch")),
    "cnn": (("conv#", "conv_out"), ("_convs.#", "_logits")),
    "cnn value": (("conv_value_#", "conv_value_out"), ("_value_branch_separate.#",) * 2),
    "parts": (("", "logits"), ("", "logits_layer")),
    "parts value": (("", "value_out"), ("", "value_layer")),
    "lstm": (("lstm", "logits"), ("lstm", "_logits_branch")),
    "lstm value": (("", "values"), ("", "_value_branch")),
    "dqn": (("hidden", "dense"), ("advantage_module.dueling_A_#", "advantage_module.A")),
    "dqn value": (("dense", "dense"), ("value_module.dueling_V_#", "value_module.V")),
}
_LOG_STDS = {
    f"{owner}.log_std"
    for owner in ("_append_free_log_std", "action_model._append_free_log_std", "pi", "_pi_head")
}
# Kept among the weights, though the config gives them.
_SETTINGS = ("log_std_clip_param_const", "target_entropy")
_TARGET_NETWORKS = ("_target_encoder", "_target_af", "_target_vf", "_old_encoder", "_old_pi")


class Match(NamedTuple):
    """How a tensor of one network becomes its counterpart in another."""

    source: str
    shape: Shape  # that it then has
    columns: np.ndarray | None = None  # the source's column for each, if their order differs

    def convert(self, value: torch.Tensor) -> torch.Tensor:
        """Converts the source's tensor, or one of its optimizer's moments."""
        value = value.reshape(self.shape)
        return value if self.columns is None else value[:, self.columns]


def tensors_of(keras: str, layer: str) -> dict[str, str]:
    """Returns torch's name for each variable of a Keras layer, by a pattern for its name there."""
    start, bare = rf"/{keras}(_\d+)*", layer.removesuffix("._model.0")
    if keras == "noisy":
        return {f"_{name}": f"{bare}.{name}" for name in ("sigma_w", "sigma_b", "w", "b")}
    if keras == "lstm":  # TensorFlow 1 names no cell, and its gates are hard sigmoids
        names = {"kernel": "weight_ih", "recurrent_kernel": "weight_hh", "bias": "bias_ih"}
        return {rf"{start}/lstm_cell\w*/{k}": f"{bare}.{name}_l0" for k, name in names.items()}
    plain = {f"{start}/kernel": f"{layer}.weight", f"{start}/bias": f"{layer}.bias"}
    return {start: layer} if keras in ("log_std", "log_alpha") else plain


def from_keras(kernel: np.ndarray | torch.Tensor) -> np.ndarray:
    """Returns a kernel with torch's axes. An LSTM's four gates are in the same order in both."""
    return np.asarray(kernel).transpose((3, 2, 0, 1) if kernel.ndim == 4 else None).copy()


def is_setting(name: str) -> bool:
    return name.rpartition(".")[2] in _SETTINGS


def is_in_target_network(name: str) -> bool:
    owner, is_inside, _ = name.partition(".")
    return bool(is_inside) and (owner in _TARGET_NETWORKS or owner.startswith("target_qf"))


def paths_of(shapes: Shapes) -> dict[Path, dict[str, str]]:
    """Returns the layers on each path, in order and by their place."""
    layers = _layers_in_use(shapes)
    has_own_critic = any(part.paths == ("critic",) and part.kind == "trunk" for part, _ in layers)
    paths: dict[Path, dict[str, str]] = {}
    for path in ("actor", "critic", "q", "twin_q"):
        on_path = [(part, layer) for part, layer in layers if path in part.paths]
        if path == "critic" and has_own_critic:
            on_path = [(part, layer) for part, layer in on_path if part.paths != _BOTH]
        kinds = [part.kind for part, _ in on_path]
        if kinds and _is_convolutional_value(on_path[-1][1], shapes):
            kinds[-1] = "head"
        # BC's encoder leads to no critic, and a head without its trunk has no known place.
        if "trunk" in kinds and (path == "actor" or "head" in kinds):
            paths[path] = _places([layer for _, layer in on_path], kinds, shapes)
    return paths


def roles_of(shapes: Shapes) -> dict[Role, str]:
    """Returns the name of the tensor that has each role. The actor's come first."""
    found = {
        Role(path, place, name.rpartition(".")[2]): name
        for path, layers in paths_of(shapes).items()
        for place, layer in layers.items()
        for name in shapes
        if name.rpartition(".")[0] == layer
    }
    return found | {Role("actor", "output", "log_std"): n for n in shapes if n in _LOG_STDS}


def matches(target: Shapes, source: Shapes, inputs: np.ndarray | None = None) -> dict[str, Match]:
    """Matches each of the target's tensors with the one of its role, or else with its namesake.

    Args:
        inputs: For each input of the target, its position among those of the source.
    """
    if all(target.get(name) == shape for name, shape in source.items()):  # perhaps only a part
        return {name: Match(name, shape) for name, shape in target.items() if name in source}
    mine, theirs = roles_of(target), roles_of(source)
    found: dict[str, Match] = {}
    for role, name in mine.items():
        if name in found or role not in theirs:
            continue
        shape = source[theirs[role]]
        if target[name] == (*shape, 1, 1) or shape == (*target[name], 1, 1):
            shape = target[name]  # the old stack ends a CNN with a 1x1 convolution
        columns = None
        takes_inputs = (role.place, role.tensor) == ("0", "weight") and len(shape) == 2
        if takes_inputs and inputs is not None and shape[1] >= len(inputs):
            columns = np.concatenate([inputs, np.arange(len(inputs), shape[1])])
        elif role.tensor == "weight_ih_l0":
            columns = _image_columns(name, theirs[role], source, role.path)
        found[name] = Match(theirs[role], shape, columns)
    for name in (target.keys() & source.keys()) - found.keys():
        if name not in mine.values() or name not in theirs.values():  # or their roles differ
            found[name] = Match(name, source[name])
    return {name: found[name] for name in target if name in found}


def _layers_in_use(shapes: Shapes) -> list[tuple[Part, str]]:
    names = {name.rpartition(".")[0] for name in shapes}
    # The old stack builds value layers that its LSTM and its DQN then pass over.
    idle: tuple[str, ...] = ()
    if any(name.startswith("advantage_module.") for name in names):
        idle = ("_value_branch",)
    elif "lstm" in names:
        idle = ("_value_branch_separate",)
    in_order = sorted(names, key=lambda name: [int(n) for n in re.findall(r"\d+", name)])
    in_use = [name for name in in_order if not name.startswith(idle)]
    layers = []
    for part in TABLE:
        pattern = "|".join(map(re.escape, part.old + part.new)).replace(re.escape("#"), r"\d+")
        layers += [(part, name) for name in in_use if re.fullmatch(pattern, name)]
    return layers


def _is_convolutional_value(layer: str, shapes: Shapes) -> bool:
    """Tells whether it ends the old stack's separate critic for images, which has no head."""
    is_convolution = len(shapes.get(f"{layer}.weight", ())) == 4
    return is_convolution and layer.startswith("_value_branch_separate")


def _places(layers: list[str], kinds: Sequence[str], shapes: Shapes) -> dict[str, str]:
    places, count = {}, 0
    for layer, kind in zip(layers, kinds, strict=True):
        if kind == "lstm":
            places["lstm"] = layer
        elif kind == "head" and layer == layers[-1]:
            places["output"] = layer
        elif len(shapes.get(f"{layer}.weight", ())) == 1:
            places[f"norm before {count}"] = layer
        else:
            places[str(count)] = layer
            count += 1
    return places


def _image_columns(target: str, source: str, shapes: Shapes, path: Path) -> np.ndarray | None:
    """Reorders an LSTM's inputs: the old stack flattens an image by channel, the new by pixel."""
    from_old, to_old = source.startswith("lstm."), target.startswith("lstm.")
    layers = [shapes.get(f"{layer}.weight", ()) for layer in paths_of(shapes)[path].values()]
    channels = [shape[0] for shape in layers if len(shape) == 4]
    size = shapes[source][1]
    if from_old == to_old or not channels or size % channels[-1]:
        return None
    by_pixel = np.arange(size).reshape(channels[-1], -1).T.ravel()
    return by_pixel if from_old else np.argsort(by_pixel)
