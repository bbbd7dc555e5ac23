"""Gets and sets an RLModule's state, without stock's narrowing of dtypes and lenient loading."""

import copy
from collections.abc import Iterable

import torch
from ray.rllib.core.rl_module.apis import InferenceOnlyAPI, TargetNetworkAPI

from rllib_ckpt.errors import CheckpointError
from rllib_ckpt.rllib.ray_internals import versions
from rllib_ckpt.rllib.ray_types import EnvRunner, Learner, RLModule, StateDict
from rllib_ckpt.state import origins
from rllib_ckpt.state.compare import compare, digest_of
from rllib_ckpt.state.convert import copy_of, pack
from rllib_ckpt.state.rng import rngs_preserved
from rllib_ckpt.state.weights import (
    ADVICE,
    Leftovers,
    check_some_ids,
    check_some_weights,
    check_weights,
    damaged_by_stock,
    load_weights,
    named_like,
    plain_name,
)
from rllib_ckpt.storage.names import DEFAULT_ID


def get_all(
    multi: RLModule, wanted: list[str] | None, unwanted: list[str] | None, inference_only: bool
) -> StateDict:
    """Does what `MultiRLModule.get_state` does, for the chosen modules."""
    if not origins.is_stock(multi.get_state):
        return _users_state(multi, wanted, not_components=unwanted, inference_only=inference_only)
    return {
        module_id: get(module, inference_only)
        for module_id, module in by_id(multi).items()
        if multi._check_component(module_id, wanted, unwanted)
    }


def require_all(module_ids: Iterable[str], weights: StateDict) -> None:
    if missing := [module_id for module_id in module_ids if module_id not in weights]:
        raise CheckpointError(
            f"The checkpoint has no rl_module/{missing[0]}. To load only some modules, use "
            "`restore_from_path(path, component=...)`."
        )


def check_all(multi: RLModule, weights: StateDict) -> None:
    """Checks a whole state, in which each module that is given must be given whole."""
    known = by_id(multi)
    for module_id, state in weights.items():
        if module_id in known and _is_torch(known[module_id]):
            wanted = expected(known[module_id])
            advice = versions.CRITIC_ADVICE if versions.critics_differ(wanted, state) else ADVICE
            check_weights(wanted, state, f"module {module_id}", advice)
        elif module_id not in known and origins.is_stock(multi.get_state):
            raise _no_such(module_id, known)


def check_some(multi: RLModule, weights: StateDict) -> dict[str, Leftovers]:
    """Checks weights, of which any part may be given. Returns what will not match, by owner."""
    known, found = by_id(multi), {}
    unknown = [module_id for module_id in weights if module_id not in known]
    if unknown and origins.is_stock(multi.get_state):
        if len(unknown) == len(weights):
            raise _no_such(unknown[0], known)
        found["the given modules"] = check_some_ids(known, weights, "module")
    for module_id, module in known.items():
        if not (_is_torch(module) and (state := weights.get(module_id))):
            continue
        wanted, owner = expected(module), f"module {module_id}"
        # The user's own `set_state` may well take other names than its `get_state` gives.
        may_rename = not origins.is_stock(module.set_state)
        if not may_rename or wanted.keys() & named_like(wanted, state).keys():
            found[owner] = check_some_weights(wanted, state, owner, may_rename)
    return {owner: leftovers for owner, leftovers in found.items() if any(leftovers)}


def set_all(module: RLModule, weights: StateDict) -> None:
    if hasattr(module, "_rl_modules") and not origins.is_stock(module.set_state):
        module.set_state(copy.deepcopy(weights))
        return
    for module_id, each in by_id(module).items():
        if module_id not in weights:
            continue
        state = weights[module_id]
        if not _is_torch(each):
            each.set_state(copy.deepcopy(state))
        elif origins.is_stock(each.set_state):
            load_weights(each, state)
        else:
            state = named_like(each.state_dict(), state) if isinstance(state, dict) else state
            each.set_state(copy.deepcopy(state))
            load_weights(each, damaged_by_stock(state))


def get(module: RLModule, inference_only: bool) -> StateDict:
    if not _is_torch(module):
        return module.get_state(inference_only=inference_only)
    weights = dict(module.state_dict())
    if not origins.is_stock(module.get_state):  # the user's own, which builds on stock's
        state = _users_state(module, inference_only=inference_only)
        exact = {key: value for key, value in damaged_by_stock(weights).items() if key in state}
        return {**state, **pack(exact)[0]}
    if inference_only and (dropped := training_only(module)):
        weights = {key: v for key, v in weights.items() if not f"{key}.".startswith(dropped)}
    return pack(weights)[0]


def _users_state(module: RLModule, *args: object, **kwargs: object) -> StateDict:
    """Calls the user's `get_state`, and undoes its edits to the live weights that stock gives."""
    is_sync = kwargs.get("inference_only")  # which does to the run what it does on stock
    networks = [each for each in by_id(module).values() if _is_torch(each) and not is_sync]
    before = [copy_of(dict(each.state_dict())) for each in networks]
    try:
        return copy.deepcopy(module.get_state(*args, **kwargs))
    finally:
        for network, weights in zip(networks, before, strict=True):
            if compare(weights, dict(network.state_dict())):
                load_weights(network, weights)


def expected(module: RLModule) -> StateDict:
    weights = module.state_dict()
    if origins.is_stock(module.get_state):
        return weights
    # The user's `get_state` may add, drop or rename keys.
    return {key: weights.get(key) for key in _users_state(module)}


def _no_such(module_id: str, known: Iterable[str]) -> CheckpointError:
    return CheckpointError(
        f"There is no module {module_id!r}. The modules are: {', '.join(known)}."
    )


def training_only(module: RLModule) -> tuple[str, ...]:
    """Returns the prefixes of the weights that runners are not sent."""
    if not isinstance(module, InferenceOnlyAPI) or module.inference_only:
        return ()
    return tuple(f"{name}." for name in module.get_non_inference_attributes())


def online_prefixes(network: object) -> dict[str, str]:
    """Returns, by the start of a target network's names, that of the network it follows."""
    if not isinstance(network, TargetNetworkAPI):
        return {}
    try:
        pairs = network.get_target_network_pairs()
    except AttributeError:  # a runner's module has none
        return {}
    names = {id(each): f"{plain_name(name)}." for name, each in network.named_modules()}
    return {names[id(b)]: names[id(a)] for a, b in pairs if id(a) in names and id(b) in names}


def unsent(module: RLModule) -> StateDict:
    """Returns the weights of a runner's module that no sync fills, as a recurrent critic's.

    They stay as they were drawn, yet the critic's states reach the train batch.
    """
    prefixes = training_only(module)
    weights = module.state_dict() if prefixes else {}
    return {key: value for key, value in weights.items() if f"{key}.".startswith(prefixes)}


def digests(module: RLModule) -> dict[str, bytes]:
    """Returns the digest of each weight that a sync sends."""
    weights, unsent = module.state_dict() if _is_torch(module) else {}, training_only(module)
    return {
        plain_name(key): digest_of(value)
        for key, value in weights.items()
        if torch.is_tensor(value) and not f"{key}.".startswith(unsent)
    }


def differs(module: RLModule, theirs: dict[str, bytes]) -> bool:
    """Tells whether it has a weight that another module has too, with other digests."""
    mine = digests(module) if theirs else {}
    return any(theirs[key] != mine[key] for key in mine.keys() & theirs.keys())


def warm_up(holder: EnvRunner | Learner | None) -> None:
    """Calls `is_stateful()`, in whose first, cached call DreamerV3 draws random numbers."""
    with rngs_preserved():
        for each in of(holder).values():
            each.is_stateful()


def of(holder: EnvRunner | Learner | None) -> dict[str, RLModule]:
    return by_id(getattr(holder, "module", None))


def by_id(module: RLModule | None) -> dict[str, RLModule]:
    """Returns the members of a MultiRLModule, or the one module."""
    if module is None:
        return {}
    found = dict(module.items()) if hasattr(module, "_rl_modules") else {DEFAULT_ID: module}
    return {module_id: each.unwrapped() for module_id, each in found.items()}


def _is_torch(module: RLModule) -> bool:
    return isinstance(module, torch.nn.Module)
