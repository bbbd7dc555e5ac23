"""`load_policy` against `Algorithm.from_checkpoint`, and `.act` against the same steps by hand.

    python scripts/bench_serving.py [--rounds 3]

Each pair is timed in turns, in one process with Ray already started. The figures are medians of
wall time.
"""

import json
from collections.abc import Callable
from typing import Any

from timing import on_each_network, on_stack, race, report

Act = Callable[[Any], Any]


def make_config(stack: str, kind: str) -> Any:
    """Default PPO on Pendulum, with its default two runners."""
    from ray.rllib.algorithms.ppo import PPOConfig
    from ray.rllib.connectors.env_to_module import MeanStdFilter

    config = on_stack(PPOConfig(), stack).environment("Pendulum-v1")
    config.training(train_batch_size=256, num_epochs=1)
    model, filtered = {"use_lstm": kind == "LSTM", "max_seq_len": 20}, kind == "filter"
    if stack == "new":
        connector = (lambda env, spaces, device: MeanStdFilter()) if filtered else None
        return config.rl_module(model_config=model).env_runners(env_to_module_connector=connector)
    config.env_runners(observation_filter="MeanStdFilter" if filtered else "NoFilter")
    return config.training(model=model)


def by_hand_new(algo: Any) -> tuple[Act, Callable[[], None]]:
    from ray.rllib.connectors.env_to_module import MeanStdFilter
    from ray.rllib.env.single_agent_episode import SingleAgentEpisode

    runner, now = algo.env_runner, {}
    module = runner.module.eval()
    for connector in runner._env_to_module[MeanStdFilter]:
        connector._update_stats = False

    def act(obs: Any) -> Any:
        if now:
            out = now["out"]
            extra = {key: value[0] for key, value in out.items() if key == "state_out"}
            now["episode"].add_env_step(obs, out["actions"][0], 0.0, extra_model_outputs=extra)
        else:
            now["episode"] = SingleAgentEpisode(observations=[obs], len_lookback_buffer=0)
        shared = {"rl_module": module, "episodes": [now["episode"]], "explore": False}
        shared["shared_data"] = {}
        outputs = module.forward_inference(runner._env_to_module(**shared))
        now["out"] = runner._module_to_env(batch=outputs, **shared)
        return now["out"]["actions_for_env"][0]

    return act, now.clear


def by_hand_old(algo: Any) -> tuple[Act, Callable[[], None]]:
    from ray.rllib.utils.policy import local_policy_inference

    policy = algo.get_policy()

    def act(obs: Any) -> Any:
        return local_policy_inference(policy, "env", "agent", obs, explore=False)[0][0]

    return act, lambda: policy.agent_connectors.reset("env")


class Stateless:
    """Sends the state through JSON text at every step, as a server without memory does."""

    def __init__(self, policy: Any) -> None:
        self.policy = policy

    def reset(self) -> None:
        self.policy.reset()
        self.state = json.dumps(self.policy.get_state())

    def act(self, obs: Any) -> Any:
        self.policy.set_state(json.loads(self.state))
        action = self.policy.act(obs)
        self.state = json.dumps(self.policy.get_state())
        return action


def measure(stack: str, kind: str, path: str, rounds: int) -> None:
    import numpy as np
    from ray.rllib.algorithms.algorithm import Algorithm

    import rllib_ckpt as rc

    algo = make_config(stack, kind).build_algo()
    algo.train()
    algo.save(path)
    algo.stop()  # its local runner stays usable

    observations = np.random.default_rng(0).uniform(-1, 1, (200, 3)).astype(np.float32)

    def episode(act: Act, reset: Callable[[], None]) -> list[Any]:
        reset()
        return [act(obs) for obs in observations]

    policy = rc.load_policy(path)
    stock = (by_hand_new if stack == "new" else by_hand_old)(algo)
    np.testing.assert_allclose(episode(policy.act, policy.reset), episode(*stock), atol=1e-5)
    times = race(5 * rounds, lambda: episode(policy.act, policy.reset), lambda: episode(*stock))
    report(f"act, {stack} stack, {kind}", *(t.wall / len(observations) for t in times))

    rc.export(path, file := f"{path}/../policy.onnx")
    shipped = rc.load_policy(file)
    times = race(5 * rounds, lambda: episode(shipped.act, shipped.reset), lambda: episode(*stock))
    report(f"act with ONNX, {stack} stack, {kind}", *(t.wall / len(observations) for t in times))

    for name, each in {"checkpoint": policy, "ONNX": shipped}.items() if kind == "LSTM" else ():
        served = Stateless(each)
        times = race(5 * rounds, lambda s=served: episode(s.act, s.reset), lambda: episode(*stock))
        report(f"stateless, {stack} stack, {name}", *(t.wall / len(observations) for t in times))

    if kind == "filter":
        loads = (lambda: rc.load_policy(path)), (lambda: Algorithm.from_checkpoint(path))
        times = race(rounds, *loads, after=lambda x: isinstance(x, Algorithm) and x.stop())
        report(f"load_policy, {stack} stack", *(t.wall for t in times))


if __name__ == "__main__":
    on_each_network(__doc__, measure)
