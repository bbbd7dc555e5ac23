"""From a state or a checkpoint into an Algorithm."""

import functools
import logging
from typing import Any

from rllib_ckpt.errors import CheckpointError, UsageError, printable
from rllib_ckpt.rllib import (
    buffers,
    compat,
    exact,
    kept,
    layout,
    pickling,
    recovery,
    remote,
    runners,
    settings,
    snapshot,
    stock,
)
from rllib_ckpt.rllib.layout import LEARNER_FOLDER
from rllib_ckpt.rllib.options import options_of
from rllib_ckpt.rllib.probe import ProbeError
from rllib_ckpt.rllib.undo import transaction
from rllib_ckpt.state import attributes
from rllib_ckpt.state.compare import compare
from rllib_ckpt.state.convert import copy_of, sharing_memory
from rllib_ckpt.state.placement import has_moved, unpack_placed
from rllib_ckpt.state.rng import set_rngs
from rllib_ckpt.storage.names import ALGORITHM_STATE, KEY
from rllib_ckpt.storage.reader import Source

logger = logging.getLogger("rllib_ckpt")


def from_path(algorithm: Any, path: Any, filesystem: Any, component: str | None) -> None:
    with transaction(algorithm), layout.reading(path, filesystem, component) as (source, prefix):
        if component:
            state = _component(algorithm, source, prefix, component.strip("/"))
        else:
            state = read(algorithm, source)
        with sharing_memory():
            algorithm.set_state(state)


def selected(algorithm: Any, source: Source, selection: dict[str, Any], own_config: bool) -> None:
    """The old stack's `from_checkpoint`, which can pick policies and remap them."""
    with transaction(algorithm), sharing_memory():
        state = read(algorithm, source, selection)
        if own_config and "settings" in state[KEY]:  # what differs is stock's own rewriting
            state[KEY]["settings"]["now"] = dict(algorithm._ckpt.given)
        algorithm.__setstate__(state)
        mapping, trainable = selection.get("policy_mapping_fn"), selection.get("policies_to_train")

        def remap(worker: Any) -> None:
            worker.set_policy_mapping_fn(mapping)
            if trainable is not None:
                worker.set_is_policy_to_train(trainable)

        for group in runners.groups(algorithm).values():
            remote.on_runners(group, lambda _: remap)


def read(algorithm: Any, source: Source, selection: dict[str, Any] | None = None) -> dict[str, Any]:
    """A whole checkpoint. `selection` holds the old stack's arguments of `from_checkpoint`."""
    new = compat.is_new_stack(algorithm.config)
    if ALGORITHM_STATE in source.names and new != layout.is_new_stack(source):
        stacks = ("old", "new") if new else ("new", "old")
        raise CheckpointError(
            "{} is from the {} API stack, and this config uses the {} one. Set `config.api_stack` "
            "to match.".format(source, *stacks)
        )
    state = snapshot.stack_of(algorithm).read(algorithm, source, selection or {})
    own = kept.own_part(state) or {}
    if source.entries is None and "runners" not in own:
        own = stock.own_part(algorithm, source, state)
    wanted = [f"{name}.pkl" for name in buffers.of(algorithm)]
    if buffers.are_stored(algorithm.config):
        own["buffers"] = {n[:-4]: pickling.read(source, n) for n in wanted if n in source.names}
    source.check_unread(lambda name: not name.startswith(LEARNER_FOLDER))  # the Learner does those
    algorithm._ckpt.from_path = True
    return {**state, KEY: own}


def apply(algorithm: Any, state: dict[str, Any]) -> None:
    """Everything but RLlib's metrics and iteration, which the caller has set."""
    keeper, stack = algorithm._ckpt, snapshot.stack_of(algorithm)
    own = {k: v for k, v in (kept.own_part(state) or {}).items() if k != "mark"}
    if not own and state.get("worker", {}).get("policy_ids"):
        own = {"stock": True}  # a whole state of the old stack
    changed = settings.changed(own["settings"], keeper.given) if "settings" in own else {}
    if keeper.is_twin and "runners" in own:
        own["runners"] = runners.only_local(algorithm, own["runners"])
    declared = unpack_placed(*own["declared"]) if "declared" in own else None
    moved = "declared" in own and has_moved(own["declared"][1])
    if declared:  # first, since the mapping function may be a callback's method
        runners.put_callbacks(runners.callbacks_of(algorithm), declared["callbacks"], moved)
    stack.apply(algorithm, state, own, set(changed))
    if declared:
        attributes.put(algorithm, declared["algorithm"], moved)
        vars(algorithm).update(own["progress"])
        algorithm._counters.clear()
        algorithm._counters.update(own["counters"])
    learned = any(key in state for key in ("learner_group", "worker"))
    replays = own.get("probes") and learned and not keeper.is_twin  # a check compares more
    if replays and (differences := stack.replay(algorithm, own["probes"])):
        if not options_of(algorithm.config).accept_changed_outputs:
            raise ProbeError(differences)
        logger.warning("Accepting changed outputs: %s", differences[0])
    if own and keeper.purpose != "undo":
        decoded = _decode_buffers(algorithm, state, own)
        keeper.finishing.append(functools.partial(_finish, algorithm, own, changed, decoded))
    if learned and keeper.purpose != "undo":
        keeper.finishing.append(functools.partial(recovery.note_owed, algorithm, own, set(changed)))


def _decode_buffers(algorithm: Any, state: dict[str, Any], own: dict[str, Any]) -> dict[str, Any]:
    found = {}
    for name in buffers.of(algorithm) if buffers.are_stored(algorithm.config) else ():
        if (saved := own.get("buffers", {}).get(name)) is not None:
            saved = pickling.loads(saved) if isinstance(saved, bytes) else saved
            found[name] = buffers.decode(algorithm, name, saved)
        elif name in state:  # stock's own slot, on the old stack
            (filled := buffers.empty_like(algorithm, name)).set_state(copy_of(state[name]))
            found[name] = buffers.decode(algorithm, name, buffers.encode(filled))
    return found


def _finish(algorithm: Any, own: dict[str, Any], changed: dict[str, Any], decoded: Any) -> None:
    keeper = algorithm._ckpt
    for name, buffer in decoded.items():
        buffers.install(getattr(algorithm, name), buffer)
    if keeper.is_twin:
        return
    _tell(algorithm, own, changed, bool(decoded))
    for key in set(settings.MULTI_AGENT) - changed.keys() if "settings" in own else ():
        # A run built from a checkpoint's config is still the run that began with the first one.
        keeper.given[key] = own["settings"]["given"].get(key, keeper.given.get(key))
    if options_of(algorithm.config).exact_resume and own.get("rngs"):
        reasons = runners.land_all(algorithm, own["runners"], set(changed))
        for reason in reasons + snapshot.stack_of(algorithm).land(algorithm, own):
            exact.warn(reason, keeper.said)
        set_rngs(own["rngs"])
        return
    if options_of(algorithm.config).exact_resume:
        exact.warn("the checkpoint was written without it", keeper.said)
    if decoded and compat.is_new_stack(algorithm.config):
        # The episodes under way would not join their beginnings in the restored buffer.
        remote.on_runners(algorithm.env_runner_group, lambda _: exact.restart_episodes)


def _tell(algorithm: Any, own: dict[str, Any], changed: dict[str, Any], has_buffer: bool) -> None:
    """Each of these is said once in an Algorithm's life."""
    messages = []
    if changed:
        found = [d for key, (old, new) in changed.items() for d in compare(old, new, (key,))]
        listing = ", ".join(f"{d.path} ({d.expected} -> {d.found})" for d in found)
        messages.append(f"These settings differ from the checkpoint's, and win: {listing}.")
    sizes = own.get("buffer_sizes")
    if buffers.of(algorithm) and not has_buffer and (sizes is None or any(sizes.values())):
        messages.append(
            f"Resuming without the replay buffer. To keep it, set `{buffers.SETTING}=True` in the "
            "config that saves and in the one that restores."
        )
    if own.get("stock"):
        messages.append(
            "Stock RLlib wrote this checkpoint. What it does not save, such as adaptive "
            "coefficients and temperatures, is not restored."
        )
    if own.get("non_finite"):
        messages.append(f"The restored {own['non_finite'][0]} holds NaN or Inf.")
    for message in (m for m in messages if m not in algorithm._ckpt.said):
        algorithm._ckpt.said.add(message)
        logger.warning("%s", printable(message))


def _component(algorithm: Any, source: Source, prefix: str, component: str) -> dict[str, Any]:
    state = layout.read_tree(source, prefix)
    if compat.is_new_stack(algorithm.config):
        return layout.nested(component, state)
    folder, _, policy_id = component.partition("/")
    if folder != "policies" or not policy_id:
        raise UsageError(f"On the old API stack a component is 'policies/<id>', not {component!r}.")
    return {"worker": {"policy_states": {policy_id: state}}}
