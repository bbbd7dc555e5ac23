"""Resuming in another process, which walks sets of ids the other way round."""

import subprocess
import sys

import pytest
import ray

from tests.configs import same, weights_of
from tests.pickled_names import assert_names_are_pinned

ORDERS = "[list({'left', 'right'}), list({'p0', 'p1'})]"


@ray.remote(num_cpus=0)
class Elsewhere:
    def orders(self):
        return eval(ORDERS)

    def resume(self, config, path, iterations):
        algorithm = config.build_algo()
        try:
            algorithm.restore(path)
            for _ in range(iterations):
                algorithm.train()
            return weights_of(algorithm)
        finally:
            algorithm.stop()


def hash_seed_for(orders):
    command = [sys.executable, "-Sc", f"print({ORDERS})"]
    for seed in map(str, range(100)):
        if subprocess.check_output(command, env={"PYTHONHASHSEED": seed}) == f"{orders}\n".encode():
            return seed
    pytest.fail(f"No hash seed gives {orders}.")


def start():
    backwards = [order[::-1] for order in eval(ORDERS)]
    variables = {"PYTHONHASHSEED": hash_seed_for(backwards)}
    actor = Elsewhere.options(runtime_env={"env_vars": variables}).remote()
    assert ray.get(actor.orders.remote()) == backwards
    return actor


def assert_resumes(actor, algorithm, config, path, iterations=2):
    """Saves the Algorithm, trains it on, and stops it. Returns the weights at the end."""
    algorithm.save(path)
    assert_names_are_pinned(path)
    saved = weights_of(algorithm)
    for _ in range(iterations):
        algorithm.train()
    expected = weights_of(algorithm)
    algorithm.stop()
    found = ray.get(actor.resume.remote(config, path, iterations))
    assert same(expected, found) and not same(saved, found)
    return found
