"""The manual's deployment, on real Ray Serve."""

import json
import os
import socket
import urllib.request
from concurrent.futures import ThreadPoolExecutor

import gymnasium as gym
import numpy as np
import psutil
import pytest

import rllib_ckpt as rc
from tests.configs import tiny
from tests.manual import samples_of
from tests.test_docs import DOCS


def deployment():
    """Returns the manual's, which also tells its process, and listens on loopback only."""
    [sample] = [each for each in samples_of(DOCS / "shipping.md") if "serve.deployment" in each]
    exec(sample, names := {"rc": rc, "__name__": "__main__"})
    agent = names["Agent"]

    class Telling(agent.func_or_class):
        def __init__(self, path):
            from ray.serve._private import replica

            # Once this returns, a replica opens a port on every interface. No setting stops it.
            replica.add_port_to_grpc_server = lambda server, _: server.add_insecure_port(
                "127.0.0.1:0"
            )
            super().__init__(path)

        async def __call__(self, request):
            return {**await super().__call__(request), "process": os.getpid()}

    return agent.options(func_or_class=Telling)


def episode(act, seed):
    env, actions = gym.make("Pendulum-v1", max_episode_steps=40), []
    (obs, _), reward, done = env.reset(seed=seed), None, False
    while not done:
        actions.append(act(obs, reward))
        obs, reward, _, done, _ = env.step(np.float32(actions[-1]))
    return actions


@pytest.mark.slow
def test_two_replicas_play_whole_episodes_as_load_policy_does(build, tmp_path):
    from ray import serve

    build(tiny("PPO", "new", "lstm", "box", "filter"), 1).save(tmp_path)
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))

    def client(seed):
        answers = [{}]

        def act(obs, reward):
            step = {"obs": obs.tolist(), "reward": reward, "state": answers[-1].get("state")}
            with direct.open(f"http://127.0.0.1:{port}/", json.dumps(step).encode(), 60) as answer:
                answers.append(json.load(answer))
            return answers[-1]["action"]

        return episode(act, seed), {each["process"] for each in answers[1:]}

    serve.start(http_options={"host": "127.0.0.1", "port": port})
    try:
        serve.run(deployment().bind(str(tmp_path)))
        with ThreadPoolExecutor(4) as pool:
            played = list(pool.map(client, range(4)))
        for process in set().union(*(processes for _, processes in played)):
            ports = [c for c in psutil.Process(process).net_connections() if c.status == "LISTEN"]
            assert all(each.laddr.ip.endswith("127.0.0.1") for each in ports)
    finally:
        serve.shutdown()

    assert max(len(processes) for _, processes in played) == 2
    policy = rc.load_policy(tmp_path)
    for seed, (actions, _) in enumerate(played):
        policy.reset()
        expected = episode(lambda obs, reward: policy.act(obs, reward=reward), seed)
        np.testing.assert_allclose(actions, expected, atol=1e-6)
