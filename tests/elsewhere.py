"""Resuming in another process, which walks sets of ids the other way round."""

import functools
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


def backwards():
    return [order[::-1] for order in eval(ORDERS)]


@functools.cache
def hash_seed():
    command = [sys.executable, "-Sc", f"print({ORDERS})"]
    for seed in map(str, range(100)):
        found = subprocess.check_output(command, env={"PYTHONHASHSEED": seed}, text=True)
        if found == f"{backwards()}\n":
            return seed
    pytest.fail(f"No hash seed gives {backwards()}.")


def start():
    actor = Elsewhere.options(runtime_env={"env_vars": {"PYTHONHASHSEED": hash_seed()}}).remote()
    assert ray.get(actor.orders.remote()) == backwards()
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
