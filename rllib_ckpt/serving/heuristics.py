"""What an old-stack Policy without a model, such as a random or scripted one, looks at."""

import dis
import inspect

import tree
from ray.rllib.policy import Policy
from ray.rllib.policy.sample_batch import SampleBatch

# Every Policy starts with these views. `compute_actions` gets two of them, as these arguments.
_ARGUMENTS = {
    SampleBatch.PREV_ACTIONS: "prev_action_batch",
    SampleBatch.PREV_REWARDS: "prev_reward_batch",
}
_BOOKKEEPING = "rewards terminateds truncateds eps_id unroll_id agent_index t".split()  # noqa: SIM905


def drop_unused_views(policy: Policy) -> None:
    """RLlib does so only for a policy with a loss. Any other would need rewards, and a history."""
    words = _words_in_code(type(policy))
    if _passes_arguments_on(policy):
        words |= set(_ARGUMENTS.values())
    sees_batch = "compute_actions_from_input_dict" in words
    for name in policy.view_requirements.keys() & {*_ARGUMENTS, *_BOOKKEEPING}:
        if _ARGUMENTS.get(name) not in words and not (sees_batch and name in words):
            policy.view_requirements[name].used_for_compute_actions = False


def _passes_arguments_on(policy: Policy) -> bool:
    """Whether `compute_actions` uses its `**kwargs`, in which any other code may look."""
    method = inspect.unwrap(type(policy).compute_actions)
    used = tree.flatten([each.argval for each in dis.get_instructions(method)])
    rest = inspect.getfullargspec(method).varkw
    return rest is not None and rest in used


def _words_in_code(cls: type[Policy]) -> set[str]:
    """The names of its own methods and all that they use. An unused argument is not among them."""
    words = []
    for base in cls.__mro__[: cls.__mro__.index(Policy)]:
        for name, method in vars(base).items():
            if inspect.isfunction(method):
                instructions = dis.get_instructions(inspect.unwrap(method))
                words += [name, *tree.flatten([each.argval for each in instructions])]
    return {word.lower() for word in words if isinstance(word, str)}
