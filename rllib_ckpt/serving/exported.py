"""Acting with an exported file, by the description that it holds. ONNX needs no ray or torch."""

import io
import json
import re
from collections.abc import Callable, Sequence
from pathlib import PurePath
from typing import Any

import numpy as np
import tree
import xxhash

from rllib_ckpt.errors import CheckpointError, UsageError, explained, require_extra
from rllib_ckpt.serving.as_json import decode
from rllib_ckpt.serving.observations import leaves
from rllib_ckpt.storage.location import locate
from rllib_ckpt.storage.names import KEY

VERSION = 1  # of the description, which a file holds under `KEY`
TOLERANCE = 1e-4

# Takes the flat inputs and gives the flat outputs, in the order of the description.
Runner = Callable[[list[np.ndarray]], Sequence[np.ndarray]]


def read_onnx(data: bytes) -> tuple[Runner, str | None]:
    require_extra("export", ["onnxruntime"], "An onnx file")
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.log_severity_level = 4  # an error is raised too
    session = onnxruntime.InferenceSession(data, options, ["CPUExecutionProvider"])
    names = [each.name for each in session.get_inputs()]
    description = session.get_modelmeta().custom_metadata_map.get(KEY)
    return lambda inputs: session.run(None, dict(zip(names, inputs, strict=True))), description


def read_pt2(data: bytes) -> tuple[Runner, str | None]:
    import torch

    program = torch.export.load(io.BytesIO(data), extra_files=(extra := {KEY: ""}))
    module, like = program.module(), program.example_inputs[0]

    def run(inputs: list[np.ndarray]) -> list[np.ndarray]:
        with torch.no_grad():
            outputs = module(*tree.unflatten_as(like, list(map(torch.tensor, inputs))))
        return [output.numpy() for output in tree.flatten(outputs)]

    return run, extra[KEY]


_READERS = {".onnx": read_onnx, ".pt2": read_pt2}


def is_export(path: object) -> bool:
    # Tune's Checkpoint is an `os.PathLike` that raises, and a URI may end in a query.
    if not isinstance(path, str | PurePath) or not re.search(r"(?i)\.(onnx|pt2)($|\?)", str(path)):
        return False
    return not locate(path).is_dir()


def load(path: Any, trusted: bool, device: object, **others: object) -> "FileActor":
    """Returns the actor of an exported file. `others` only suit a checkpoint."""
    file, others["device"] = locate(path), None if str(device) == "cpu" else device
    if given := [name for name, value in others.items() if value is not None]:
        raise UsageError(
            f"{file} is one policy as it was exported, and runs on the CPU. Leave out {given[0]}."
        )
    if file.name.lower().endswith(".pt2") and not trusted:
        raise UsageError(
            f"torch can run code when it loads {file}. If you trust the file, pass trusted=True "
            "(--trusted). An onnx file needs no trust."
        )
    if not file.exists():
        raise UsageError(f"{file} does not exist.")
    return FileActor(file.read(), str(file))


class FileActor:
    """Plays the file with these bytes, once it has given its test vectors. See `actor.Stepper`."""

    def __init__(self, data: bytes, path: str, check: bool = True) -> None:
        self._data, self._path = data, path
        self._states: dict[int, list[np.ndarray]] = {}  # of each row that is under way
        with explained(f"{path} does not load as an exported policy"):
            self._run, text = _READERS[PurePath(path).suffix.lower()](data)
            self.about = about = json.loads(text) if text else {}
            if about.get("version") != VERSION:
                raise CheckpointError(
                    f"{path} holds no description that this release of rllib_ckpt reads. "
                    "Export the checkpoint again."
                )
            self.observation_space = decode(about["observation_space"])
            self.action_space = decode(about["action_space"])
            self.source = {**about["source"], "path": path}
            self.has_users_code = about["has_users_code"]
            self._shapes = {each["role"]: each["shape"][1:] for each in about["inputs"]}
            states = [shape for role, shape in self._shapes.items() if role.startswith("state_in")]
            self._first = [np.zeros(shape, np.float32) for shape in states]
            self._actions = leaves(self.action_space)
            if check:
                self.check()
        self.takes_reward = "reward" in self._shapes
        self.remembers = bool(states) or self.takes_reward
        self.acts_by_row = not self.has_users_code
        self.digest = xxhash.xxh3_64_hexdigest(data)

    def __reduce__(self) -> tuple[Any, ...]:
        return FileActor, (self._data, self._path), {"_states": self._states}

    def another(self) -> "FileActor":
        """Returns one with episodes of its own, and the same runtime."""
        twin = object.__new__(FileActor)
        vars(twin).update(vars(self), _states={})
        return twin

    def step(
        self,
        observations: list[Any],
        rewards: list[float],
        explore: bool,
        details: bool = False,
        infos: list[Any] | None = None,
    ) -> tuple[list[Any], dict[str, np.ndarray]]:
        if explore:
            raise UsageError(f"{self._path} cannot explore. Only its checkpoint can.")
        if details and self.about["details"] is None:
            raise UsageError(
                f"{self._path} has no details. Export it with details=True (--details)."
            )
        rows, states = range(len(observations)), self._states
        by_row = [tree.flatten(observations[row]) + states.get(row, self._first) for row in rows]
        inputs = list(map(np.array, zip(*by_row, strict=True)))
        if self.takes_reward:
            inputs.append(np.array([rewards[row] * (row in states) for row in rows], np.float32))
        if "noise" in self._shapes:
            inputs.append(gumbel((len(rows), *self._shapes["noise"])))
        with explained(f"{self._path} fails on these observations"):
            outputs = self._run(inputs)
        first = len(tree.flatten(self._actions))
        last = first + len(self._first)
        for row in rows if self.remembers else ():
            states[row] = [each[row] for each in outputs[first:last]]
        by_row = [[each[row] for each in outputs[:first]] for row in rows]
        actions = [tree.unflatten_as(self._actions, each) for each in by_row]
        return actions, dict(zip(self.about["details"] or (), outputs[last:], strict=True))

    def reset(self, row: int) -> None:
        self._states.pop(row, None)

    def get_episode(self, row: int) -> Any:
        return self._states[row]

    def set_episodes(self, saved: dict[int, Any]) -> None:
        self._states = {
            row: [x.reshape(like.shape) for x, like in zip(each, self._first, strict=True)]
            for row, each in saved.items()
        }

    def check(self) -> None:
        test = self.about["test"]
        found = self._run(decode(test["inputs"]))
        for each, *pair in zip(self.about["outputs"], decode(test["outputs"]), found, strict=True):
            failure = f"{self._path} does not give its test vectors: {each['name']}"
            largest_gap(pair[0], pair[1], failure, "It has changed, or this runtime differs.")


def gumbel(shape: Sequence[int]) -> np.ndarray:
    """Draws the noise that makes the largest of some logits a sample of them."""
    return np.random.gumbel(size=shape).astype(np.float32)


def largest_gap(expected: np.ndarray, found: np.ndarray, failure: str, advice: str) -> float:
    """Returns the largest difference. Raises with the two texts if it is over the tolerance."""
    if expected.shape != found.shape:
        problem = f"expected shape {expected.shape}, found {found.shape}"
    else:
        with np.errstate(invalid="ignore"):  # a masked action's logit may be -inf on both sides
            gaps = np.where(expected == found, 0, np.abs(expected.astype(float) - found))
        if (np.isfinite(gaps) & (gaps <= TOLERANCE * np.maximum(1, np.abs(expected)))).all():
            return float(gaps.max())
        at = gaps.argmax()
        problem = f"expected {expected.flat[at]}, found {found.flat[at]}"
    raise CheckpointError(f"{failure}: {problem}. {advice}")
