"""Which of RLlib's example scripts the sweep runs, and how.

A script is run only if it is listed here. Read it first: it must reach no host but 127.0.0.1.
"""

import dataclasses
import importlib.util
from pathlib import Path


@dataclasses.dataclass(frozen=True)
class Example:
    script: str
    arguments: tuple[str, ...] = ()
    # Tells apart the rows of one script.
    variant: str = ""
    # Keep one actor of each kind that the script asks for.
    remote: bool = False
    batch: int = 128
    # How many runs the script finishes before it starts the one that it is about.
    earlier_runs: int = 0
    # For self-play, the league's size at the start. It has to grow in every iteration.
    league: int = 0

    @property
    def name(self) -> str:
        return f"{self.script}:{self.variant}" if self.variant else self.script


_TWO = ("--num-agents=2",)
_PROMOTE = ("--win-rate-threshold=-1",)
_PROMOTE_OLD = (*_PROMOTE, "--old-api-stack")
_SELF_PLAY = "multi_agent/self_play_with_open_spiel"
_LEAGUE = "multi_agent/self_play_league_based_with_open_spiel"

_EXAMPLES = [
    Example("_old_api_stack/centralized_critic"),
    Example("_old_api_stack/parametric_actions_cartpole"),
    Example("_old_api_stack/replay_buffer_api"),
    Example("algorithms/appo_custom_algorithm_w_shared_data_actor", remote=True),
    Example("algorithms/vpg_custom_algorithm"),
    Example("connectors/flatten_observations_dict_space"),
    Example("connectors/frame_stacking"),
    Example("connectors/mean_std_filtering", remote=True),
    Example("connectors/multi_agent_observation_preprocessor"),
    Example("connectors/prev_actions_prev_rewards"),
    Example("connectors/single_agent_observation_preprocessor"),
    Example("envs/agents_act_in_sequence"),
    Example("envs/agents_act_simultaneously", ("--sheldon-cooper-mode",)),
    Example("envs/async_gym_env_vectorization"),
    Example("envs/custom_env_render_method"),
    Example("envs/custom_gym_env"),
    Example("envs/env_rendering_and_recording"),
    Example("envs/env_w_protobuf_observations"),
    Example("learners/ppo_with_custom_loss_fn"),
    Example("learners/ppo_with_torch_lr_schedulers"),
    Example("learners/separate_vf_lr_and_optimizer"),
    Example("multi_agent/custom_heuristic_policy", _TWO),
    Example("multi_agent/different_spaces_for_agents", _TWO),
    Example("multi_agent/multi_agent_cartpole", _TWO),
    Example("multi_agent/multi_agent_pendulum", _TWO),
    Example("multi_agent/pettingzoo_independent_learning", _TWO),
    Example("multi_agent/pettingzoo_parameter_sharing", _TWO),
    Example("multi_agent/rock_paper_scissors_heuristic_vs_learned", _TWO),
    Example("multi_agent/rock_paper_scissors_learned_vs_learned", _TWO),
    # A promotion needs finished games, and by default one lasts up to 1000 steps.
    Example(_LEAGUE, (*_PROMOTE, "--env=markov_soccer(horizon=10)"), remote=True, league=4),
    Example(_SELF_PLAY, _PROMOTE, remote=True, league=2),
    Example(_SELF_PLAY, _PROMOTE_OLD, "old_stack", remote=True, league=2),
    Example("multi_agent/shared_encoder_cartpole", _TWO),
    Example("multi_agent/two_step_game_with_grouped_agents", _TWO),
    Example("offline_rl/cartpole_recording"),
    Example("offline_rl/pretrain_bc_single_agent_evaluate_as_multi_agent"),
    Example("offline_rl/train_w_bc_finetune_w_ppo"),
    Example("ray_tune/appo_hyperparameter_tune"),
    Example("ray_tune/custom_experiment"),
    Example("ray_tune/custom_logger"),
    Example("ray_tune/custom_progress_reporter"),
    Example("rl_modules/action_masking_rl_module"),
    Example("rl_modules/custom_cnn_rl_module"),
    Example("rl_modules/custom_lstm_rl_module"),
    Example("rl_modules/migrate_modelv2_to_new_api_stack_by_config"),
    Example("rl_modules/migrate_modelv2_to_new_api_stack_by_policy_checkpoint", earlier_runs=1),
    Example("rl_modules/pretraining_single_agent_training_multi_agent", _TWO, earlier_runs=1),
]
EXAMPLES = {example.name: example for example in _EXAMPLES}

_TENSORFLOW = "It is for TensorFlow only."
_NOT_RUN = {
    "_old_api_stack/attention_net_supervised": _TENSORFLOW,
    "_old_api_stack/parametric_actions_cartpole_embeddings_learnt_by_model": _TENSORFLOW,
    "algorithms/maml_lr_supervised_learning": "It trains a bare Learner, with no Algorithm.",
    "envs/env_connecting_to_rllib_w_tcp_client": "It opens a TCP server and waits for a client.",
    "multi_agent/self_play_footsies": "It downloads a game binary.",
    "offline_rl/offline_rl_with_image_data": "It reads from S3.",
    "ray_serve/ray_serve_with_rllib": "It serves on 0.0.0.0.",
}


def path_of(script: str) -> Path:
    return _folder() / f"{script}.py"


def not_run() -> dict[str, str]:
    """The installed scripts that the sweep leaves alone, each with the reason."""
    reasons = {name: why for name, why in _NOT_RUN.items() if path_of(name).exists()}
    for path in _folder().glob("*/*.py"):
        name = f"{path.parent.name}/{path.stem}"
        if name not in EXAMPLES and name not in reasons and "__main__" in path.read_text():
            reasons[name] = "It is not in the sweep's catalog."
    return dict(sorted(reasons.items()))


def _folder() -> Path:
    # Found without importing ray, which takes seconds.
    return Path(importlib.util.find_spec("ray").origin).parent / "rllib" / "examples"
