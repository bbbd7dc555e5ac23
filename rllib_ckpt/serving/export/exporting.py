"""Writing a checkpoint's policy in a format that other programs run."""

import contextlib
import importlib.util
import os
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import torch
import tree

from rllib_ckpt.errors import CheckpointError, UsageError, explained
from rllib_ckpt.reading.releases.view import Checkpoint
from rllib_ckpt.rllib.networks.probe import ProbeError
from rllib_ckpt.serving.export.program import Program, Runner, quiet
from rllib_ckpt.serving.opening import choose, opened
from rllib_ckpt.serving.policy import load_policy
from rllib_ckpt.serving.stacks import serving_of
from rllib_ckpt.state.compare import compare
from rllib_ckpt.storage.location import CheckpointPath, io_errors

ONNX_OPSET = 18  # torch's default changes between its releases
_PACKAGES = {"onnx": ["onnx", "onnxscript", "onnxruntime"], "safetensors": ["safetensors"]}


def export(
    path: CheckpointPath, out: Path, format: str, *, details: bool = False, **options: Any
) -> list[str]:
    """Write `out` once it is checked, and say what it holds. `options` are `load_policy`'s."""
    require_extra("export", _PACKAGES.get(format, []), f"The {format} format")
    if out.is_dir():
        raise UsageError(f"{out} is a folder. Give the name of the file to write.")
    with drafted(out, f"policy.{format}") as draft:
        if format == "safetensors":
            return _write_weights(path, draft, options)
        program = Program(load_policy(path, **options)._actor, format == "onnx", details)
        if format == "pt2":
            return _proven(program, _write_pt2(program, draft))
        return [*_proven(program, _write_onnx(program, draft)), f"ONNX opset {ONNX_OPSET}."]


def check_as_saved(checkpoint: Checkpoint, ids: list[str], wrappers: bool | None) -> list[str]:
    """For the formats that hold the weights as they are. Returns what could not be checked."""
    saved = [each["wrapper"] for each in checkpoint.normalizers() if each["of"] != "reward"]
    if saved and wrappers is None:
        raise UsageError(
            f"{checkpoint.folder} was trained with {saved[0]}, and this format has no place for "
            "its statistics. Export to onnx or pt2 with wrappers=True (--wrappers), or pass "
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


def require_extra(extra: str, packages: list[str], what: str) -> None:
    if missing := [name for name in packages if not importlib.util.find_spec(name)]:
        raise UsageError(
            f"{what} needs {', '.join(missing)}. They are in the `{extra}` extra: "
            f"pip install '.[{extra}]' in a clone, or pip install {' '.join(missing)}"
        )


@contextlib.contextmanager
def drafted(out: Path, name: str) -> Iterator[Path]:
    """A path that becomes `out` if the block ends without an error."""
    with io_errors(f"write {out}"):
        out.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(prefix=".export", dir=out.parent) as scratch:
            yield (draft := Path(scratch, name))
            if draft.is_dir() and out.is_dir():
                out.rmdir()  # Windows replaces no folder, not even an empty one
            os.replace(draft, out)


def _proven(program: Program, run: Runner) -> list[str]:
    """What the written file holds, once it has been seen to act like the policy."""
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


def _write_pt2(program: Program, file: Path) -> Runner:
    exported = program.export()
    with quiet():
        torch.export.save(exported, file)
        module = torch.export.load(file).module()

    def run(inputs: list[np.ndarray]) -> list[np.ndarray]:
        with torch.no_grad():
            outputs = module(*tree.unflatten_as(program.example, list(map(torch.tensor, inputs))))
        return [output.numpy() for output in tree.flatten(outputs)]

    return run


def _write_onnx(program: Program, file: Path) -> Runner:
    import onnxruntime

    exported = program.export()
    try:
        with quiet():
            converted: Any = torch.onnx.export(
                exported,
                input_names=program.input_names,
                output_names=program.output_names,
                opset_version=ONNX_OPSET,
                verbose=False,
            )
        for value in [*converted.model.graph.inputs, *converted.model.graph.outputs]:
            value.shape = type(value.shape)(["batch", *value.shape[1:]])
        for node in converted.model.graph:
            node.metadata_props.clear()  # the conversion's own stack traces
        converted.save(file, external_data=False)
        options = onnxruntime.SessionOptions()
        options.log_severity_level = 3
        session = onnxruntime.InferenceSession(file, options, ["CPUExecutionProvider"])
    except OSError:
        raise
    except Exception as error:  # an operation that ONNX or its runtime lacks
        raise program.refusal(error.__cause__ or error) from error
    return lambda inputs: session.run(None, dict(zip(program.input_names, inputs, strict=True)))


def _write_weights(path: CheckpointPath, file: Path, options: dict[str, Any]) -> list[str]:
    """As they were saved. It needs no network, so this works for the user's own models too."""
    import safetensors.torch

    with opened(path, options["trusted"], options["config"]) as checkpoint:
        policy_id = choose(checkpoint, options["policy_id"])
        unproven = check_as_saved(checkpoint, [policy_id], options["wrappers"])
    weights = {}
    for name, value in checkpoint.modules[policy_id].weights.items():
        if not torch.is_tensor(value) and np.asarray(value).dtype.kind not in "biuf":
            raise CheckpointError(f"safetensors holds only tensors, and {name} is none.")
        tensor = value if torch.is_tensor(value) else torch.tensor(np.asarray(value))
        weights[name] = tensor.clone(memory_format=torch.contiguous_format)  # none may be shared
    file.write_bytes(safetensors.torch.save(weights, {"format": "pt"}))
    if differences := compare(weights, safetensors.torch.load_file(file)):
        raise CheckpointError(f"The weights changed on their way to the file: {differences[0]}")
    return [
        f"{len(weights)} tensors: the weights alone, without filters or action scaling.",
        *unproven,
    ]
