"""A policy as one torch module, from raw observation to env action, and the proof that it is."""

import contextlib
import logging
import warnings
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
import torch
import tree
from gymnasium import Space, spaces
from ray.rllib.utils.spaces.space_utils import batch

from rllib_ckpt.errors import CheckpointError
from rllib_ckpt.serving import ops
from rllib_ckpt.serving.actor import Actor
from rllib_ckpt.state.tree import preserved

_EXAMPLE_ROWS = 7  # torch takes sizes of 0 and 1 for constants
_CHECKED_ROWS = (1, 32)
_CHECKED_STEPS = 8
_TOLERANCE = 1e-4
_TORCH_FOR_MEMORY = "2.13"  # the oldest that has been seen to export LSTMs and attention
_UNLIKE = "The export does not act like load_policy, so it was not written."
_ADVICE = "Check that the weights are finite and that the model draws no random numbers."

# Takes the flat inputs and gives the flat outputs, in the order of their names.
Runner = Callable[[list[np.ndarray]], Sequence[np.ndarray]]


class Program(torch.nn.Module):
    """Maps `obs, *state, reward` to `actions, *state, *details`, each only where it is used."""

    def __init__(self, actor: Actor, by_name: bool, details: bool = False) -> None:
        """Traces the actor. With `by_name`, a Dict's leaves are inputs in the order of names."""
        super().__init__()
        self.actor, self.network, self.details = actor, actor.network, details
        if actor.is_scripted:
            raise ops.NotExportable("A random or scripted policy, which has no torch network,")
        if details:
            self.critic = actor.critic()  # so that its weights are the program's
        leaves = ops.leaves(actor.observation_space)
        self.obs_space = _sorted(leaves) if by_name else leaves
        self.action_space = ops.leaves(actor.action_space)
        for space in tree.flatten([self.obs_space, self.action_space]):
            if space.shape is None or space.dtype is None:
                raise ops.NotExportable(f"The space {type(space).__name__}")

        obs = tree.map_structure(
            torch.tensor, self._observations(_EXAMPLE_ROWS, np.random.default_rng(0))
        )
        memory = ops.Memory(_EXAMPLE_ROWS)
        with torch.no_grad():
            self.detail_names = list(actor.trace(obs, memory, details)[1])
        self.state = list(memory.inputs.values())
        self.takes_reward = memory.reward_input is not None
        self.example = (obs, *self.state)
        numbers = range(len(self.state))
        self.input_names = _names("obs", self.obs_space) + [f"state_in_{i}" for i in numbers]
        if self.takes_reward:
            self.example += (memory.reward_input,)
            self.input_names.append("reward")
        self.output_names = _names("actions", self.action_space)
        self.output_names += [f"state_out_{i}" for i in numbers] + self.detail_names

    def forward(self, obs: Any, *rest: torch.Tensor) -> Any:
        memory = ops.Memory(tree.flatten(obs)[0].shape[0], rest)
        actions, details = self.actor.trace(obs, memory, self.details)
        actions = tree.map_structure(
            lambda a, space: a.to(torch.tensor(np.zeros((), space.dtype)).dtype),
            actions,
            self.action_space,
        )
        others = [memory.outputs[key] for key in memory.inputs]
        # DQN gives one tensor under two names, and each needs an output of its own.
        others += [details[name].clone() for name in self.detail_names]
        return (_sorted(actions), *others) if others else _sorted(actions)

    def export(self) -> torch.export.ExportedProgram:
        rows = {0: torch.export.Dim.DYNAMIC}
        obs, *rest = tree.map_structure(lambda _: rows, self.example)
        shapes = (obs, tuple(rest)) if rest else (obs,)
        # The checks of a distribution branch on values, which a graph cannot.
        unchecked = preserved(torch.distributions.Distribution, _validate_args=False)
        try:
            with torch.no_grad(), quiet(), unchecked, _SymbolicLengths():
                made = torch.export.export(self, self.example, dynamic_shapes=shapes, strict=False)
        except Exception as error:  # the user's own model can do anything
            raise self.refusal(error) from error
        for module in made.graph_module.modules():
            for node in module.graph.nodes if isinstance(module, torch.fx.GraphModule) else ():
                node.meta.pop("stack_trace", None)  # which names this machine's files
        return made

    def refusal(self, error: BaseException) -> CheckpointError:
        """Explains an error in tracing the network, or in converting the graph."""
        reason = str(error).strip().split("\n")[0][:200]
        what = f"The network {type(self.network).__name__} ({reason})"
        if torch.__version__ >= _TORCH_FOR_MEMORY:
            return ops.NotExportable(what)
        return ops.NotExportable(
            what,
            f"A network with an LSTM or attention needs a newer torch than {torch.__version__}, "
            f"such as {_TORCH_FOR_MEMORY}.",
        )

    def _observations(self, rows: int, rng: np.random.Generator) -> Any:
        return tree.map_structure(lambda space: sample(space, rows, rng), self.obs_space)

    def prove(self, run: Runner) -> float:
        """Plays episodes on `run` and on RLlib's own connectors. Returns the largest gap."""
        rng, worst = np.random.default_rng(1), 0.0
        for rows in _CHECKED_ROWS:
            for row in range(rows):
                self.actor.reset(row)
            state = [np.zeros((rows, *piece.shape[1:]), np.float32) for piece in self.state]
            # Long enough for the deepest history to fill, and then to shift.
            depth = max((piece.shape[1] for piece in state if piece.ndim > 2), default=0)
            for t in range(_CHECKED_STEPS + min(depth, 100)):
                obs = self._observations(rows, rng)
                reward = rng.normal(0, 2.0 * bool(t), rows).astype(np.float32)
                singles = [tree.map_structure(lambda x, i=i: x[i].copy(), obs) for i in range(rows)]
                actions, details = self.actor.step(singles, list(reward), False, self.details)
                expected = dict(zip(self.output_names, tree.flatten(batch(actions)), strict=False))
                inputs = [*tree.flatten(obs), *state]
                outputs = run([*inputs, reward] if self.takes_reward else inputs)
                found = dict(zip(self.output_names, outputs, strict=True))
                if differing := details.keys() ^ set(self.detail_names):
                    raise ops.NotExportable(f"The policy's own {', '.join(sorted(differing))}")
                state = [found[f"state_out_{i}"] for i in range(len(state))]
                for name, want in (expected | details).items():
                    gap = largest_gap(want, found[name], f"{_UNLIKE} {name} at step {t}", _ADVICE)
                    worst = max(worst, gap)
        return worst


def largest_gap(expected: np.ndarray, found: np.ndarray, failure: str, advice: str) -> float:
    """Returns the largest difference. Raises with the two texts if it is over the tolerance."""
    if expected.shape != found.shape:
        problem = f"expected shape {expected.shape}, found {found.shape}"
    else:
        with np.errstate(invalid="ignore"):  # a masked action's logit may be -inf on both sides
            gaps = np.where(expected == found, 0, np.abs(expected.astype(float) - found))
        if (np.isfinite(gaps) & (gaps <= _TOLERANCE * np.maximum(1, np.abs(expected)))).all():
            return float(gaps.max())
        at = gaps.argmax()
        problem = f"expected {expected.flat[at]}, found {found.flat[at]}"
    raise CheckpointError(f"{failure}: {problem}. {advice}")


def sample(space: Space, rows: int, rng: np.random.Generator) -> np.ndarray:
    shape = (rows, *(space.shape or ()))
    if isinstance(space, spaces.Box):
        # Envs write "unbounded" as the largest float too, where no network is of any use.
        low, high = (bound.astype(float) for bound in (space.low, space.high))
        bounded = (np.abs(low) < 1e6) & (np.abs(high) < 1e6)
        inside = rng.uniform(np.where(bounded, low, 0), np.where(bounded, high, 0), shape)
        values = np.where(bounded, inside, rng.normal(size=shape).clip(low, high))
        return (values if np.issubdtype(space.dtype, np.floating) else values.round()).astype(
            space.dtype
        )
    sizes = 2 if isinstance(space, spaces.MultiBinary) else getattr(space, "nvec", None)
    values = rng.integers(space.n if sizes is None else sizes, size=shape)  # type: ignore[attr-defined]
    return (values + getattr(space, "start", 0)).astype(space.dtype)


def _sorted(structure: Any) -> Any:
    """Sorts its dicts, as torch numbers their values as they come, and dm-tree by their keys."""
    if isinstance(structure, dict):
        return {key: _sorted(structure[key]) for key in sorted(structure)}
    return tuple(map(_sorted, structure)) if isinstance(structure, tuple) else structure


def _names(root: str, structure: Any) -> list[str]:
    return [".".join(map(str, (root, *path))) for path, _ in tree.flatten_with_path(structure)]


class _SymbolicLengths(torch.overrides.TorchFunctionMode):
    """Keeps RLlib's two uses of `len(tensor)` from fixing the batch size.

    A `SampleBatch` counts its rows and ignores the count; a free log std is repeated that often.
    A model that uses the number in another way fails the proof, which runs at other sizes.
    """

    _asked: Any = None

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        asked, self._asked = self._asked, None
        if func is torch.Tensor.__len__ and isinstance(size := args[0].shape[0], torch.SymInt):
            self._asked = size
            return size.node.hint
        if func is torch.Tensor.repeat and asked is not None:
            first, *others = tree.flatten(args[1:])
            args = args[0], [asked if first == asked.node.hint else first, *others]
        return func(*args, **kwargs or {})


@contextlib.contextmanager
def quiet() -> Iterator[None]:
    """Silences the exporters, which warn about much that does not matter. The proof decides."""
    before = logging.root.manager.disable
    logging.disable(logging.WARNING)
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            yield
    finally:
        logging.disable(before)
