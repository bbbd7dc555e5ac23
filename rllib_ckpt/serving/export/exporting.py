"""Writes an export as a draft, compares that with the checkpoint, and only then names it."""

import contextlib
import importlib
import importlib.util
import os
import tempfile
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
import tree
from ray.rllib.utils.spaces.space_utils import unbatch

from rllib_ckpt.errors import CheckpointError, UsageError, explained
from rllib_ckpt.reading.catalog import newest
from rllib_ckpt.reading.releases import eras
from rllib_ckpt.reading.releases.folders import Folder
from rllib_ckpt.reading.releases.view import Checkpoint
from rllib_ckpt.rllib.networks.probe import ProbeError
from rllib_ckpt.serving import ops
from rllib_ckpt.serving.export import plain
from rllib_ckpt.serving.export.file_formats import FORMATS, PROGRAMS
from rllib_ckpt.serving.export.program import Program, Runner, quiet, sample
from rllib_ckpt.serving.opening import choose, opened
from rllib_ckpt.serving.policy import load_policy
from rllib_ckpt.serving.stacks import serving_of
from rllib_ckpt.state.compare import compare
from rllib_ckpt.storage.location import CheckpointPath, io_errors, locate
from rllib_ckpt.storage.names import MANIFEST, is_buffer_file
from rllib_ckpt.storage.reader import Source

_LEFT_OUT = (
    "Left out, as stock RLlib has no place for them: checksums, a replay buffer, and state that "
    "stock does not save, such as KL coefficients."
)


def export_file(
    path: CheckpointPath, out: Path, name: str, *, details: bool = False, **options: Any
) -> list[str]:
    """Writes `out` in the format `name`, and says what it holds. `options` are `load_policy`'s."""
    format = FORMATS[name]
    assert format.write
    require_extra("export", format.packages, f"The {name} format")
    if out.is_dir():
        raise UsageError(f"{out} is a folder. Give the name of the file to write.")
    with drafted(out, f"policy.{name}") as draft:
        if format.holds == "program":
            program = Program(load_policy(path, **options)._actor, format.by_name, details)
            with quiet():
                run = format.write(program, draft)
            return [*_proven(program, run), *format.notes]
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


def require_extra(extra: str, packages: Sequence[str], what: str) -> None:
    if missing := [name for name in packages if not importlib.util.find_spec(name)]:
        raise UsageError(
            f"{what} needs {', '.join(missing)}. They are in the `{extra}` extra: "
            f"pip install '.[{extra}]' in a clone, or pip install {' '.join(missing)}"
        )


@contextlib.contextmanager
def drafted(out: Path, name: str) -> Iterator[Path]:
    """Gives a path that becomes `out` if the block ends without an error."""
    with io_errors(f"write {out}"):
        out.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(prefix=".export", dir=out.parent) as scratch:
            yield (draft := Path(scratch, name))
            if draft.is_dir() and out.is_dir():
                out.rmdir()  # Windows replaces no folder, not even an empty one
            os.replace(draft, out)


def _proven(program: Program, run: Runner) -> list[str]:
    """Says what the written file holds, once it has been seen to act like the policy."""
    with explained("The export does not run, so it was not written"):
        difference = program.prove(run)
    inputs = [x.numpy() for x in tree.flatten(program.example)]
    described = [
        f"{name} {x.dtype}[{', '.join(['batch', *map(str, x.shape[1:])])}]"
        for name, x in zip(program.input_names, inputs, strict=True)
    ]
    notes = [f"inputs: {', '.join(described)}", f"outputs: {', '.join(program.output_names)}"]
    if program.state:
        notes.append("Start each episode with zero state; feed state_out_N back as state_in_N.")
    if program.details and not program.detail_names:
        notes.append("This network has no details to add.")
    return [*notes, f"Compared with load_policy: largest difference {difference:.1e}."]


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
    compared = []
    for key in original.modules:
        try:
            expected = _actions(original.folder.source.origin, key, original.folder.trusted)
        except (CheckpointError, AttributeError):  # it needs trust or an agent, or has odd spaces
            continue
        try:
            found = _actions(draft, key, original.folder.trusted)
        except UsageError:  # a class of ours is now embedded code, or it lacks what we record
            continue
        if differences := compare(expected, found):
            raise CheckpointError(f"The copy acts differently: {differences[0]}")
        compared.append(key)
    acts = f", and the same actions from {', '.join(compared)}" if compared else ""
    return f"Compared with the original: the same weights{acts}."


@quiet()
def _actions(path: CheckpointPath, policy_id: str, trusted: bool) -> list[Any]:
    actor = load_policy(path, policy_id, trusted=trusted, wrappers=False)._actor
    leaves, rng = ops.leaves(actor.observation_space), np.random.default_rng(0)
    episode = unbatch(tree.map_structure(lambda space: sample(space, 8, rng), leaves))
    return [actor.step([obs], [1.0], False)[0] for obs in episode]
