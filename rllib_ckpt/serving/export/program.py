"""A policy as one torch module, from raw observation to env action, and its graph."""

import contextlib
import inspect
import io
import itertools
import logging
import traceback
import warnings
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
import torch
import tree
from gymnasium import Space

from rllib_ckpt.errors import UsageError
from rllib_ckpt.serving import ops
from rllib_ckpt.serving.actor import Actor
from rllib_ckpt.serving.as_json import encode
from rllib_ckpt.serving.export.proof import ROWS, Observed
from rllib_ckpt.serving.observations import leaves, stacked
from rllib_ckpt.state.origins import origin
from rllib_ckpt.state.tree import preserved

_EXAMPLE_ROWS = 7  # torch takes sizes of 0 and 1 for constants
_TEST_VALUES = 2**13  # in the inputs of the test vectors, unless one row has more
_TORCH_FOR_MEMORY = "2.13"  # the oldest that has been seen to export LSTMs and attention


def require_traceable(actor: Actor) -> None:
    if actor.is_scripted:
        raise ops.NotExportable("A random or scripted policy, which has no torch network,")
    for space in tree.flatten([leaves(actor.observation_space), leaves(actor.action_space)]):
        if space.shape is None or space.dtype is None:
            raise ops.NotExportable(f"The space {type(space).__name__}, which has no fixed shape,")


class Program(torch.nn.Module):
    """Maps `obs, *state, reward, noise` to `actions, *state, *details`, each only if it is used.

    Attributes:
        names: By our name for each flat input and then output, the one that it has in the file.
    """

    def __init__(
        self, actor: Actor, observed: Observed, by_name: bool, details: bool, names: Mapping
    ) -> None:
        """Traces the actor. With `by_name`, a Dict's leaves are inputs in the order of names."""
        super().__init__()
        self.actor, self.network, self.details = actor, actor.network, details
        if details:
            self.critic = actor.critic()  # so that its weights are the program's
        parts = leaves(actor.observation_space)
        self.obs_space = _sorted(parts) if by_name else parts
        self.action_space = leaves(actor.action_space)

        obs = self._stacked(next(observed.batches(_EXAMPLE_ROWS, 1)))
        memory = ops.Memory(_EXAMPLE_ROWS)
        with torch.no_grad(), self.explaining():
            self.detail_names = list(actor.trace(obs, memory, details)[1])
        self.state, self.fed = list(memory.inputs.values()), memory.fed
        self.example = (obs, *self.state, *self.fed.values())
        numbers = range(len(self.state))
        inputs = [*_names("obs", self.obs_space), *(f"state_in_{i}" for i in numbers), *self.fed]
        outputs = _names("actions", self.action_space) + [f"state_out_{i}" for i in numbers]
        self.names = _renamed([*inputs, *outputs, *self.detail_names], names)
        self.input_names = list(self.names.values())[: len(inputs)]
        self.output_names = list(self.names.values())[len(inputs) :]
        kinds = tree.flatten([obs, tree.map_structure(_like, self.action_space)])
        self.is_float32 = all(x.dtype != torch.float64 for x in (*kinds, *self.parameters()))

    def forward(self, obs: Any, *rest: torch.Tensor) -> Any:
        fed = dict(zip(self.fed, rest[len(self.state) :], strict=True))
        memory = ops.Memory(tree.flatten(obs)[0].shape[0], rest, fed)
        with _Strict(memory.size):
            actions, details = self.actor.trace(obs, memory, self.details)
        actions = tree.map_structure(lambda a, s: a.to(_like(s).dtype), actions, self.action_space)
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
        with self.explaining(), torch.no_grad(), unchecked, _SymbolicLengths():
            made = torch.export.export(self, self.example, dynamic_shapes=shapes, strict=False)
        for module in made.graph_module.modules():
            for node in module.graph.nodes if isinstance(module, torch.fx.GraphModule) else ():
                node.meta.pop("stack_trace", None)  # which names this machine's files
                if self.is_float32:
                    _make_float32(node)
        for tensors in (made.state_dict, made.constants) if self.is_float32 else ():
            tensors.update({name: _as_float32(each) for name, each in tensors.items()})
        made.graph_module.recompile()
        return made

    def description(self, observed: Observed) -> dict[str, Any]:
        """Returns its inputs and outputs, and as test vectors those of an episode's second step."""
        size = sum(x[0].numel() for x in tree.flatten(self.example))
        rows, rng = min(max(_TEST_VALUES // size, 1), ROWS), np.random.default_rng(0)
        state = [torch.zeros(rows, *piece.shape[1:]) for piece in self.state]
        for batch in itertools.islice(observed.batches(rows, 2), 2):
            fed = [torch.tensor(rng.normal(size=(rows, *x.shape[1:]))) for x in self.fed.values()]
            given = (self._stacked(batch), *state, *(each.float() for each in fed))
            inputs = [each.numpy().copy() for each in tree.flatten(given)]
            with torch.no_grad(), self.explaining():
                outputs = tree.flatten(self(*given))
            state = outputs[len(tree.flatten(self.action_space)) :][: len(state)]
        arrays = [*inputs, *(each.numpy() for each in outputs)]
        tensors = [
            {"name": name, "role": role, "dtype": x.dtype.name, "shape": ["batch", *x.shape[1:]]}
            for (role, name), x in zip(self.names.items(), arrays, strict=True)
        ]
        count = len(inputs)
        return {
            "observation_space": encode(self.actor.observation_space),
            "action_space": encode(self.actor.action_space),
            "inputs": tensors[:count],
            "outputs": tensors[count:],
            "details": self.detail_names if self.details else None,
            "has_users_code": self.actor.has_users_code,
            "test": {"inputs": encode(arrays[:count]), "outputs": encode(arrays[count:])},
        }

    @contextlib.contextmanager
    def explaining(self) -> Iterator[None]:
        """Cuts an error in tracing or converting down to its reason and the user's line."""
        try:
            with quiet():
                yield
        except (ops.NotExportable, UsageError, OSError):
            raise
        except Exception as error:  # the user's own model can do anything
            cause = error.__cause__ or error
            reason = f"{type(cause).__name__}: {cause}".strip().split("\n")[0][:200]
            place, advice = _users_line(self.network, error), []
            if torch.__version__ < _TORCH_FOR_MEMORY:
                advice.append(
                    f"A network with an LSTM or attention needs a newer torch than "
                    f"{torch.__version__}, such as {_TORCH_FOR_MEMORY}."
                )
            raise ops.NotExportable(f"The network {place} ({reason})", *advice) from None

    def _stacked(self, observations: list[Any]) -> Any:
        columns = tree.flatten(stacked(observations))
        return tree.unflatten_as(self.obs_space, list(map(torch.tensor, columns)))


def _users_line(network: Any, error: BaseException | None) -> str:
    """Names the user's innermost line in the error, or else the first of the user's methods."""
    ours, found = ("python", "torch", "ray", "ours"), []
    own = [m for m in network.modules() if origin(type(m)) not in ours]
    for function in vars(type(own[0])).values() if own else ():
        if inspect.isfunction(function) and "forward" in function.__name__:
            found.append((function.__code__.co_filename, function.__code__.co_firstlineno))
    names = {base.__module__ for each in own for base in type(each).__mro__} - {"builtins"}
    while error:
        for frame, line in traceback.walk_tb(error.__traceback__):
            home = frame.f_globals.get("__name__", "")
            if origin(home) in ("user", "example") or (home in names and origin(home) not in ours):
                found.append((frame.f_code.co_filename, line))
        error = error.__cause__
    name = type(own[0] if own else network).__name__
    return "{} at {}, line {}".format(name, *found[-1]) if found else name


def _renamed(ours: list[str], names: Mapping[str, str]) -> dict[str, str]:
    if unknown := [name for name in names if name not in ours]:
        raise UsageError(f"names (--name) has {unknown[0]!r}, and the export has only {ours}.")
    found = {name: names.get(name, name) for name in ours}
    if len(set(found.values())) < len(ours):
        raise UsageError(f"names (--name) gives two tensors one name: {found}.")
    return found


def _like(space: Space) -> torch.Tensor:
    return torch.tensor(np.zeros((), space.dtype))


def _make_float32(node: torch.fx.Node) -> None:
    node.meta["val"] = torch.fx.node.map_aggregate(node.meta.get("val"), _as_float32)
    if any(each is torch.float64 for each in (*node.args, *node.kwargs.values())):
        node.args, node.kwargs = torch.fx.node.map_aggregate((node.args, node.kwargs), _as_float32)


def _as_float32(value: Any) -> Any:
    if torch.is_tensor(value) and value.dtype == torch.float64:
        return value.float()
    return torch.float32 if value is torch.float64 else value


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


class _Strict(torch.overrides.TorchFunctionMode):
    """Rewrites the calls in RLlib's own networks that torch allows, and a graph does not."""

    def __init__(self, rows: Any) -> None:
        super().__init__()
        self._rows = rows

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is torch._is_all_true:  # the Dirichlet distribution insists on its checks
            return True
        if func in (torch.squeeze, torch.Tensor.squeeze):  # discrete SAC's, of a longer axis
            dim = args[1] if args[1:] else (kwargs or {}).get("dim")
            if type(dim) is int and args[0].dim() and args[0].shape[dim] != 1:
                return args[0]
        if func is torch.einsum and any(x.is_floating_point() for x in tree.flatten(args[1:])):
            args = args[0], *(x * 1.0 for x in tree.flatten(args[1:]))  # DreamerV3 mixes dtypes
        result = func(*args, **kwargs or {})
        # torch would tell only at the end, when the user's line is no longer known.
        if isinstance(self._rows, torch.SymInt) and self._rows.node.expr.is_number:
            self._rows = None  # or it would raise again while that error unwinds
            raise ValueError("here or just before, it fixes the size of the batch")
        return result


@contextlib.contextmanager
def quiet() -> Iterator[None]:
    """Silences the exporters, which warn about much and print whole graphs. The proof decides."""
    before = logging.root.manager.disable
    logging.disable(logging.ERROR)
    try:
        with warnings.catch_warnings(), contextlib.redirect_stderr(io.StringIO()):
            warnings.simplefilter("ignore")
            yield
    finally:
        logging.disable(before)
