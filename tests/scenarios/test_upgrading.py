"""An earlier release's checkpoint on each supported Ray, without the real samples."""

import json

import pytest

import rllib_ckpt as rc
from tests.configs import tiny

pytestmark = pytest.mark.ray_version


def test_the_step_count_goes_on(build, tmp_path, said):
    def steps(result):
        return result["env_runners"]["num_env_steps_sampled_lifetime"]

    stock = build(tiny(), stock=True)
    first = steps(stock.train())
    stock.save(str(tmp_path))
    about = tmp_path / "rllib_checkpoint.json"
    about.write_text(json.dumps({**json.loads(about.read_text()), "ray_version": "2.40.0"}))

    algorithm = rc.load_algorithm(tmp_path, verify_every=0, trusted=True)
    try:
        assert any("it does not hold" in line for line in said())
        assert steps(algorithm.train()) == 2 * first > 0
    finally:
        algorithm.stop()
