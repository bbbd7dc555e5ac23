"""Records a few inputs of each network and their outputs, and replays them after every restore.

Checksums prove that the weights came back. Only this proves that they mean the same: that no
activation, layer order or line of model code has changed.
"""

import copy
from collections.abc import Callable, Collection, Mapping
from typing import Any, TypeAlias

import gymnasium as gym
import numpy as np
import torch
import tree
from ray.rllib.utils.spaces.space_utils import batch as stacked
from torch.overrides import TorchFunctionMode

from rllib_ckpt.errors import CheckpointError
from rllib_ckpt.rllib.checkpointer import SaveRequest
from rllib_ckpt.rllib.networks import stock_networks
from rllib_ckpt.rllib.pickling import copies
from rllib_ckpt.rllib.ray_types import ModelV2, RLModule, SampleBatch, StateDict
from rllib_ckpt.schema import Networks, Probe
from rllib_ckpt.state.compare import Difference, compare, digest_of
from rllib_ckpt.state.convert import array_copy, to_array, to_torch
from rllib_ckpt.state.divergence import non_finite
from rllib_ckpt.state.rng import get_rngs, rngs_preserved, sampled_twice
from rllib_ckpt.state.tree import leaves, path_text

Network: TypeAlias = RLModule | ModelV2

_ROWS = 4
_DRAWS = 256
# As a share of an output's largest value. Even one CPU sums in another order with other threads,
# and CUDA multiplies float32 with a 10-bit mantissa by default.
_TOLERANCE = {"float64": 1e-9, "float32": 1e-4}
_COARSE_TOLERANCE = 5e-2
_ACCELERATOR_TOLERANCE = 1e-2
_ADVICE = "If the change is intended, use `enable(config, accept_changed_outputs=True)`."


def capture(
    networks: Mapping[str, object],
    batches: StateDict,
    request: SaveRequest,
    frozen: Collection[str],
) -> Networks:
    """Records the probes. A `frozen` network keeps its last one, if it is known to be the same."""
    found: Networks = {"probes": {}, "non_finite": []}
    if request.purpose in ("undo", "check"):  # whose restore replays nothing
        return found
    in_memory = request.purpose == "memory"
    for name, network in networks.items():
        known = stock_networks.known_of(network) if name in frozen and not in_memory else {}
        if "probe" not in known:
            known["probe"] = record(network, batches.get(name), digest=in_memory)
        if known["probe"]:
            found["probes"][name] = known["probe"]
        if "non_finite" not in known and request.search_later:
            request.search_later(name, network)
            continue
        if "non_finite" not in known:
            known["non_finite"] = non_finite(network)
        found["non_finite"] += [f"{name}/{key}" for key in known["non_finite"]]
    return found


def replay_all(
    networks: Mapping[str, Network], probes: dict[str, Probe], frozen: Collection[str]
) -> list[Difference]:
    """Replays the probes, but none that a `frozen` network is known to have given as it is."""
    found = []
    for name in (name for name in networks if name in probes):
        is_stored = name in frozen and "digest" not in probes[name]
        known = stock_networks.known_of(networks[name]) if is_stored else {}
        if known.get("probe") and not compare(known["probe"], probes[name]):
            continue
        found += replay(networks[name], probes[name], name)
        if not found:
            known["probe"] = probes[name]
    return found


def record(network: object, batch: StateDict | None, digest: bool = False) -> Probe | None:
    """Returns the probe of an RLModule or a ModelV2, from rows of its last train batch.

    A network that has not trained gets seeded samples of its observation space. `digest` is for
    a state in memory, whose weights the user may edit on purpose.
    """
    if not isinstance(network, torch.nn.Module):
        return None
    for real in (True, False):
        if real and not batch:
            continue
        try:
            inputs = _real_inputs(network, batch) if real else _sampled_inputs(network)
            found, is_coarse = outputs(network, inputs)
        except Exception:  # such as a module that needs inputs which only a connector makes
            continue
        probe = Probe(inputs=inputs, outputs=found, real=real, device=_device(network).type)
        if is_coarse:
            probe["coarse"] = True
        if digest:
            probe["digest"] = _digest(network)
        return probe
    return None


def replay(network: Network, probe: Probe, name: str, partly: bool = False) -> list[Difference]:
    """Returns where the outputs differ. `partly` is for a network without its critic."""
    if "digest" in probe and probe["digest"] != _digest(network):
        return []
    try:
        with copies.watching_stand_ins(used := list[str]()):
            found, is_coarse = outputs(network, probe["inputs"])
    except Exception as error:
        if used:  # the network needs what its copy lacks, which says nothing about the weights
            return []
        return [Difference(f"probe/{name}", "outputs", f"{type(error).__name__}: {error}")]
    dtypes = {str(p.dtype).removeprefix("torch.") for p in network.parameters()} or {"float32"}
    tolerance = max(_TOLERANCE.get(dtype, _COARSE_TOLERANCE) for dtype in dtypes)
    if is_coarse or probe.get("coarse"):
        tolerance = _COARSE_TOLERANCE
    if {probe["device"], _device(network).type} != {"cpu"}:
        tolerance = max(tolerance, _ACCELERATOR_TOLERANCE)
    expected = {key: value for key, value in probe["outputs"].items() if key in found or not partly}
    found = {key: found[key] for key in expected if key in found}
    differences = compare(expected, found, ("probe", name), tolerance)
    if differences and _may_be_drawn(network, probe["inputs"], expected, tolerance):
        return []
    return differences


def _may_be_drawn(
    network: Network, inputs: dict[str, Any], expected: dict[str, Any], tolerance: float
) -> bool:
    """Tells whether each output comes with some seed.

    A sampled action can come twice by chance, and so be recorded. Another device draws otherwise.
    """
    for seed in range(_DRAWS):
        with rngs_preserved(seed):
            before = get_rngs()
            found, _ = _run(_to_run(network), inputs)
            has_drawn = get_rngs() != before
        expected = {k: v for k, v in expected.items() if compare(v, found.get(k), (), tolerance)}
        if not expected or not has_drawn:
            break
    return not expected


class _Precision(TorchFunctionMode):
    """Notes whether anything was computed in 16 bits, which under autocast no weight shows."""

    is_coarse = False

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        result = func(*args, **(kwargs or {}))
        first = result[0] if type(result) is tuple and result else result
        if torch.is_tensor(first) and first.dtype in (torch.float16, torch.bfloat16):
            self.is_coarse = True
        return result


class ProbeError(CheckpointError):
    def __init__(self, differences: list[Difference], advice: str = _ADVICE) -> None:
        super().__init__(differences, advice)

    def __str__(self) -> str:
        return (
            f"The restored weights give other outputs than when they were saved: {self.args[0][0]}."
            f" The model's settings or code have changed, or it has state that is not saved. "
            f"{self.args[1]}"
        )


def outputs(network: Network, inputs: dict[str, Any]) -> tuple[dict[str, Any], bool]:
    """Returns the float outputs of each head that runs, and whether 16 bits were used.

    Sampled ones are left out, since no other device or release draws the same numbers.
    """
    (found, is_coarse), (again, _) = sampled_twice(lambda: _run(_to_run(network), inputs))
    return {key: v for key, v in found.items() if not compare(v, again[key])}, is_coarse


def _to_run(network: Network) -> Any:
    copied = stock_networks.copy_to_run(network)
    return copies.to_run(network) if copied is None else copied


def _run(network: Network, inputs: dict[str, Any]) -> tuple[dict[str, Any], bool]:
    """Runs a copy, since a forward pass may change modes, caches, counters and statistics."""
    found, tensors = {}, to_torch(inputs, _device(network))
    network.eval()
    with torch.no_grad(), _Precision() as precision:
        for position, (name, head) in enumerate(_heads(network).items()):
            try:
                found[name] = head(dict(tensors))
            except Exception:
                if position == 0:  # the others need columns or layers that may not be there
                    raise
    arrays = {
        path_text(path): to_array(value.float() if value.itemsize < 4 else value, copied=True)
        for path, value in leaves(found)
        if torch.is_tensor(value) and value.is_floating_point()
    }
    return arrays, precision.is_coarse


def _heads(network: Network) -> dict[str, Callable[[Any], Any]]:
    """Returns the calls that give its outputs, in order."""
    if _is_module(network):
        names = ("forward_inference", "compute_values", "compute_q_values")
        return {name: getattr(network, name) for name in names if hasattr(network, name)}
    last: dict[str, Any] = {}

    def forward(inputs: dict[str, Any]) -> Any:
        states = [inputs[key] for key in inputs if key.startswith("state_in_")]
        lengths = torch.ones(len(states[0]), dtype=torch.long) if states else None
        last["out"], state = network(SampleBatch(inputs), states, lengths)
        return {"model_out": last["out"], "state_out": state}

    return {
        "forward": forward,
        "value_function": lambda _: network.value_function(),
        "q_values": lambda _: network.get_q_value_distributions(last["out"]),
        "state_value": lambda _: network.get_state_value(last["out"]),
        "action_model": lambda _: network.get_action_model_outputs(last["out"]),
        "critic": lambda inputs: network.get_q_values(last["out"], inputs["actions"]),
    }


def _real_inputs(network: Network, batch: StateDict) -> dict[str, Any]:
    columns = {}
    for key, column in dict.items(batch):
        arrays = tree.flatten(column) if key != "infos" else []
        if arrays and all(_is_numeric(array) for array in arrays):
            columns[key] = tree.map_structure(lambda a: array_copy(a[:_ROWS]), column)
    if not _is_module(network):
        wanted = {"obs", "actions", *network.view_requirements}
        columns = {key: column for key, column in columns.items() if key in wanted}
        # The batch has a state for each sequence, and all else for each step.
        rows = min(len(array) for array in tree.flatten(columns))
        return tree.map_structure(lambda a: array_copy(a[:rows], narrow=True), columns)
    if network.is_stateful() and "state_in" not in columns:
        return _with_initial_state(network, tree.map_structure(lambda a: a[:, :1].copy(), columns))
    return columns


def _sampled_inputs(network: Network) -> dict[str, Any]:
    def sample(space: gym.Space) -> Any:
        space = copy.deepcopy(space)
        space.seed(0)
        rows = stacked([space.sample() for _ in range(_ROWS)])
        return tree.map_structure(lambda a: array_copy(a, narrow=True), rows)

    if not _is_module(network):
        views = network.view_requirements.items()
        return {key: sample(view.space) for key, view in views if view.space is not None}
    inputs = {"obs": sample(network.observation_space)}
    if network.is_stateful():
        return _with_initial_state(network, tree.map_structure(lambda a: a[:, None].copy(), inputs))
    return inputs


def _with_initial_state(module: RLModule, inputs: dict[str, Any]) -> dict[str, Any]:
    rows = len(tree.flatten(inputs["obs"])[0])
    first, _ = sampled_twice(lambda: _to_run(module).get_initial_state())  # DreamerV3 draws it
    state = tree.map_structure(lambda s: np.stack([array_copy(s)] * rows), first)
    return {**inputs, "state_in": state, "is_first": np.ones(rows, np.float32)}


def _is_module(network: Network) -> bool:
    """Tells an RLModule from a ModelV2. A compiled one has another class, and the same methods."""
    return hasattr(network, "forward_inference")


def _is_numeric(value: Any) -> bool:
    array = isinstance(value, np.ndarray) and value.dtype.kind in "biuf"
    return (array or torch.is_tensor(value)) and value.ndim > 0


def _device(network: torch.nn.Module) -> torch.device:
    return next((p.device for p in network.parameters()), torch.device("cpu"))


def _digest(network: torch.nn.Module) -> str:
    return digest_of(*filter(torch.is_tensor, network.state_dict().values())).hex()
