"""What RLlib's files and our additions to them are called."""

import re

# Our one key in each of RLlib's state dicts, and in the config.
KEY = "rllib_ckpt"
MANIFEST = "rllib_ckpt.json"

DEFAULT_ID = "default_policy"
LEARNER = "learner_group/learner"
INFO = "rllib_checkpoint.json"
CONSTRUCTOR = "class_and_ctor_args.pkl"
ALGORITHM_STATE = "algorithm_state.pkl"
POLICY_STATE = "policy_state.pkl"

_STATE = re.compile(r"(.*/)?((algorithm|module|policy)_)?state\.(pkl|pt|msgpa?ck)")


def is_state_file(name: str) -> bool:
    """Whether it holds a component's state, in any release from Ray 2.1 on."""
    return bool(_STATE.fullmatch(name))
