"""Writes an export as a draft, compares that with the checkpoint, and only then names it."""

import contextlib
import json
from collections.abc import Collection
from pathlib import Path
from typing import Any

import numpy as np
import torch

from rllib_ckpt.errors import CheckpointError, UsageError, explained
from rllib_ckpt.reading.catalog import newest
from rllib_ckpt.reading.releases import eras
from rllib_ckpt.reading.releases.folders import Folder
from rllib_ckpt.reading.releases.view import Checkpoint
from rllib_ckpt.rllib.networks.probe import ProbeError
from rllib_ckpt.serving import exported
from rllib_ckpt.serving.actor import Actor
from rllib_ckpt.serving.building import build_actor
from rllib_ckpt.serving.export import plain
from rllib_ckpt.serving.export.file_formats import FORMATS, PROGRAMS
from rllib_ckpt.serving.export.program import Program, quiet
from rllib_ckpt.serving.export.proof import Observed, invented, prove
from rllib_ckpt.serving.opening import choose, opened
from rllib_ckpt.serving.stacks import serving_of
from rllib_ckpt.state.compare import compare
from rllib_ckpt.storage.location import CheckpointPath, drafted, locate
from rllib_ckpt.storage.names import MANIFEST, is_buffer_file
from rllib_ckpt.storage.reader import Source

_LEFT_OUT = (
    "Left out, as stock RLlib has no place for them: checksums, a replay buffer, and state that "
    "stock does not save, such as KL coefficients."
)


def export_program(
    actor: Actor, trials: list[Observed], about: dict, out: Path, name: str, **options: Any
) -> list[str]:
    """Writes `out` in the format `name`, and says what it holds. `options` are `Program`'s."""
    format = FORMATS[name]
    assert format.write
    program = Program(actor, trials[0], format.by_name, **options)
    about = {"version": exported.VERSION, **about, **program.description(trials[-1])}
    with drafted(out, f"policy.{name}") as draft, quiet():
        format.write(program, json.dumps(about, allow_nan=False), draft)
        with program.explaining():  # an operation that the runtime lacks
            file = exported.FileActor(draft.read_bytes(), draft.name, check=False)
        with explained("The policy fails, so its export was not written"):
            difference = max(prove(actor, file, each) for each in trials)
        file.check()
    shapes = [(x["name"], x["dtype"], ", ".join(map(str, x["shape"]))) for x in about["inputs"]]
    inputs = [f"{name} {dtype}[{shape}]" for name, dtype, shape in shapes]
    notes = [f"inputs: {', '.join(inputs)}", f"outputs: {', '.join(program.output_names)}"]
    if program.state:
        notes.append("Start each episode with zero state; feed each state back as the next input.")
    if "noise" in program.fed:
        notes.append("Feed Gumbel noise to sample as RLlib does, or zeros for the likeliest state.")
    if program.details and not program.detail_names:
        notes.append("This network has no details to add.")
    if trials[-1].origin != "invented":
        notes.append("The file holds some of these observations, as its test vectors.")
    on = " and ".join(map(str, trials))
    notes.append(f"Compared with load_policy on {on}: largest difference {difference:.1e}.")
    return [*notes, *format.notes]


def export_weights(path: CheckpointPath, out: Path, name: str, **options: Any) -> list[str]:
    """Writes `out` in the format `name`, and says what it holds. `options` are `load_policy`'s."""
    format = FORMATS[name]
    assert format.write
    with drafted(out, f"policy.{name}") as draft:
        weights, unproven = _saved_weights(path, name, options)
        if differences := compare(weights, format.write(weights, draft)):
            raise CheckpointError(f"The weights changed on their way to the file: {differences[0]}")
    held = f"{len(weights)} tensors: the weights alone, without filters or action scaling."
    return [held, *unproven, *format.notes]


def export_plain(checkpoint: Checkpoint, out: Path) -> list[str]:
    """Writes `checkpoint`, which has today's layout, to the new folder `out`."""
    if out.exists() and (not out.is_dir() or any(out.iterdir())):
        raise UsageError(f"{out} exists. Give the name of a new or an empty folder.")
    source, paths = checkpoint.folder.source, plain.LocalPaths()
    # Unlike a policy, the copy is there to train on.
    if damage := source.damage(lambda name: not is_buffer_file(name)):
        raise damage[0]
    if not source.facts and (errors := newest.damage(Folder(source))):
        raise errors[0]
    with drafted(out, "checkpoint") as draft:
        for name in source.sizes:
            if name == MANIFEST or is_buffer_file(name):
                continue
            with source.open(name) as file:
                data = file.read()
            data = plain.rewritten(data, name, checkpoint, paths)
            (draft / name).parent.mkdir(parents=True, exist_ok=True)
            (draft / name).write_bytes(data)
        note = _compare_copy(checkpoint, draft)
    return [*[_LEFT_OUT] * bool(source.facts), *paths.notes(), note]


def check_as_saved(checkpoint: Checkpoint, ids: list[str], wrappers: bool | None) -> list[str]:
    """Checks a checkpoint whose weights are exported as they are. Returns what it could not."""
    saved = [each["wrapper"] for each in checkpoint.normalizers() if each["of"] != "reward"]
    if saved and wrappers is None:
        raise UsageError(
            f"{checkpoint.folder} was trained with {saved[0]}, and this format has no place for "
            f"its statistics. Export to {PROGRAMS} with wrappers=True (--wrappers), or pass "
            "wrappers=False (--no-wrappers) if your observations are normalised already."
        )
    unproven = []
    for policy_id in ids:
        try:
            serving_of(checkpoint).networks.prove(checkpoint, policy_id)
        except ProbeError:
            raise
        except CheckpointError as error:  # the weights are right without their code
            unproven.append(f"The probe of {policy_id} is not checked: {error}")
    return unproven


def _saved_weights(
    path: CheckpointPath, format: str, options: dict[str, Any]
) -> tuple[dict[str, torch.Tensor], list[str]]:
    """Returns them with what could not be checked. The user's own models need no code for it."""
    with opened(path, options["trusted"], options["config"]) as checkpoint:
        policy_id = choose(checkpoint, options["policy_id"])
        unproven = check_as_saved(checkpoint, [policy_id], options["wrappers"])
    weights = {}
    for name, value in checkpoint.modules[policy_id].weights.items():
        if not torch.is_tensor(value) and np.asarray(value).dtype.kind not in "biuf":
            raise CheckpointError(f"{format} holds only tensors, and {name} is none.")
        tensor = value if torch.is_tensor(value) else torch.tensor(np.asarray(value))
        weights[name] = tensor.clone(memory_format=torch.contiguous_format)  # none may be shared
    return weights, unproven


def _compare_copy(original: Checkpoint, draft: Path) -> str:
    copy = eras.read(Source(locate(draft)))
    for key, module in original.modules.items():
        if differences := compare(module.weights, copy.modules[key].weights):
            raise CheckpointError(f"The copy's weights differ: {differences[0]}")
    origin, trusted = original.folder.source.origin, original.folder.trusted
    # One may need trust or an agent, or have odd spaces.
    expected = _actions(origin, original.modules, trusted, (CheckpointError, AttributeError))
    # A class of ours may now be embedded code, or the copy may lack what we record.
    found = _actions(draft, expected, trusted, (UsageError,)) if expected else {}
    if differences := compare({key: expected[key] for key in found}, found):
        raise CheckpointError(f"The copy acts differently: {differences[0]}")
    acts = f", and the same actions from {', '.join(found)}" if found else ""
    return f"Compared with the original: the same weights{acts}."


@quiet()
def _actions(
    path: CheckpointPath, ids: Collection[str], trusted: bool, excused: tuple[type[Exception], ...]
) -> dict[str, list[Any]]:
    """Returns a few actions of each policy that raises no `excused` error."""
    found: dict[str, list[Any]] = {}
    with contextlib.suppress(*excused), opened(path, trusted) as checkpoint:
        for key in ids:
            with contextlib.suppress(*excused):
                actor = build_actor(checkpoint, key, None, torch.device("cpu"), from_env=False)
                episode = invented(actor.observation_space, 8).steps
                found[key] = [actor.step([obs], [1.0], False)[0] for obs in episode]
    return found
