"""From a state or a checkpoint into an Algorithm: all of it, or nothing."""

import contextlib
import functools
import logging
from collections.abc import Iterator
from typing import Any

from ray.rllib.callbacks.utils import make_callback
from ray.rllib.core.rl_module.rl_module import RLModuleSpec

from rllib_ckpt.errors import CheckpointError, UsageError, printable
from rllib_ckpt.rllib import (
    buffers,
    compat,
    exact,
    kept,
    layout,
    pickling,
    remote,
    runners,
    settings,
    snapshot,
)
from rllib_ckpt.rllib.in_learner import LEARNER_FOLDER
from rllib_ckpt.rllib.kept import KEY
from rllib_ckpt.rllib.options import options_of
from rllib_ckpt.rllib.probe import ProbeError
from rllib_ckpt.state import attributes
from rllib_ckpt.state.compare import compare
from rllib_ckpt.state.convert import copy_of, sharing_memory, unpack
from rllib_ckpt.state.rng import get_rngs, set_rngs
from rllib_ckpt.storage.files import Source

logger = logging.getLogger("rllib_ckpt")

_TUNE_FIELDS = (
    *snapshot.PROGRESS,
    "_iteration",
    "_time_since_restore",
    "_timesteps_since_restore",
    "_iterations_since_restore",
)


@contextlib.contextmanager
def transaction(algorithm: Any) -> Iterator[None]:
    """If the block raises, the Algorithm is as it was. The outermost of nested blocks decides."""
    keeper = algorithm._ckpt
    if keeper.finishing is not None:
        yield
        return
    keeper.writer.wait()
    with remote.as_checkpoint_error("Restoring"), compat.all_policies_loaded(algorithm.env_runner):
        remote.drain(algorithm)
        undo = None if keeper.is_twin else _hold(algorithm)
        keeper.finishing, keeper.from_path = [], False
        try:
            yield
            steps = keeper.finishing
        except BaseException:
            if undo:
                undo()
                _recount(algorithm)
            raise
        finally:
            keeper.finishing = None
            with contextlib.suppress(CheckpointError):  # a dead Learner holds nothing
                snapshot.stack_of(algorithm).release(algorithm)
        for step in steps:
            step()
        _recount(algorithm)
    if keeper.from_path and not keeper.is_twin:
        functions = algorithm.config.callbacks_on_checkpoint_loaded
        kwargs = {"algorithm": algorithm}
        make_callback("on_checkpoint_loaded", algorithm.callbacks, functions, kwargs=kwargs)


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
    if layout.STATE_FILE in source.names and new != layout.is_new_stack(source):
        stacks = ("old", "new") if new else ("new", "old")
        raise CheckpointError(
            "{} is from the {} API stack, and this config uses the {} one. Set `config.api_stack` "
            "to match.".format(source.folder, *stacks)
        )
    state = snapshot.stack_of(algorithm).read(algorithm, source, selection or {})
    own = kept.own_part(state) or {}
    if source.entries is None:
        own = _from_stock(algorithm, source, state) if "runners" not in own else own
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
    declared = unpack(*own["declared"]) if "declared" in own else None
    if declared:  # first, since the mapping function may be a callback's method
        runners.put_callbacks(runners.callbacks_of(algorithm), declared["callbacks"])
    stack.apply(algorithm, state, own, set(changed))
    if declared:
        attributes.put(algorithm, declared["algorithm"])
        vars(algorithm).update(own["progress"])
        algorithm._counters.clear()
        algorithm._counters.update(own["counters"])
    learned = any(key in state for key in ("learner_group", "worker"))
    differences = stack.replay(algorithm, own["probes"]) if own.get("probes") and learned else []
    if differences and not keeper.is_twin:
        if not options_of(algorithm.config).accept_changed_outputs:
            raise ProbeError(differences)
        logger.warning("Accepting changed outputs: %s", differences[0])
    if own and keeper.purpose != "undo":
        decoded = _decode_buffers(algorithm, state, own)
        keeper.finishing.append(functools.partial(_finish, algorithm, own, changed, decoded))


def _hold(algorithm: Any) -> Any:
    """Returns the function that undoes a restore."""
    keeper = algorithm._ckpt
    fields, rngs = {name: getattr(algorithm, name) for name in _TUNE_FIELDS}, get_rngs()
    keeper.purpose = "undo"
    try:
        with sharing_memory(False):
            state = algorithm._state_but_learned()
    finally:
        keeper.purpose = "memory"
    state.update(snapshot.stack_of(algorithm).hold(algorithm))

    def undo() -> None:
        keeper.purpose = "undo"
        try:
            algorithm._set_state(state)
        except Exception as error:
            logger.error("The failed restore could not be undone: %s", printable(error))
        finally:
            keeper.purpose = "memory"
            vars(algorithm).update(fields)
            set_rngs(rngs)

    return undo


def _recount(algorithm: Any) -> None:
    if (2, 50) <= compat.RAY < (2, 53) and compat.is_new_stack(algorithm.config):
        sums = remote.on_learners(algorithm.learner_group, lambda _: compat.lifetime_sums)
        for group in runners.groups(algorithm).values():
            sums += remote.on_runners(group, lambda _: compat.lifetime_sums).values()
        compat.count_from(
            algorithm, [*sums, *map(compat.lifetime_sums, buffers.of(algorithm).values())]
        )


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


def _from_stock(algorithm: Any, source: Source, state: dict[str, Any]) -> dict[str, Any]:
    """As much of our key as a stock checkpoint's files tell."""
    own: dict[str, Any] = {"stock": True}
    config = state.get("config")
    if compat.is_new_stack(algorithm.config):
        folder = LEARNER_FOLDER + "rl_module/"
        inside = [name.removeprefix(folder) for name in source.names if name.startswith(folder)]
        own["module_ids"] = sorted({name.split("/")[0] for name in inside if "/" in name})
        own["specs"] = {}
        with contextlib.suppress(CheckpointError):  # stock's `restore` needs none of its classes
            config = pickling.read(source, layout.CONSTRUCTOR)["ctor_args_and_kwargs"][0][0]
            for module_id in own["module_ids"] if algorithm.config.is_multi_agent else ():
                made = pickling.read(source, f"{folder}{module_id}/{layout.CONSTRUCTOR}")
                spec = RLModuleSpec(made["class"], **made["ctor_args_and_kwargs"][1])
                overrides = config["algorithm_config_overrides_per_module"].get(module_id)
                own["specs"][module_id] = pickling.dumps((spec, overrides))
            if set(config["policies"]) > set(algorithm._ckpt.given["policies"]):
                own["mapping"] = runners.get_mapping(config["policy_mapping_fn"])
    if isinstance(config, dict):
        ours = ("_learner_class", "env_runner_cls", "callbacks_class", *settings.MULTI_AGENT)
        given = {k: v for k, v in settings.of_config(config).items() if k not in ours}
        own["settings"] = {"given": given, "now": {}}
    return own
