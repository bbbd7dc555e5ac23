"""A callback keeps its tallies by episode id, and is saved in the middle of an episode."""

from ray.rllib.callbacks.callbacks import RLlibCallback

from tests.configs import brief


class Tallies(RLlibCallback):
    def __init__(self):
        self.steps, self.newest, self.lengths = {}, None, []

    def on_episode_start(self, *, episode, **kwargs):
        self.steps[episode.id_], self.newest = 0, episode.id_

    def on_episode_step(self, *, episode, **kwargs):
        self.steps[episode.id_] += 1

    def on_episode_end(self, *, episode, **kwargs):
        self.lengths.append(self.steps.pop(episode.id_))


def tallies(algorithm):
    (found,) = (each for each in algorithm.env_runner._callbacks if isinstance(each, Tallies))
    return vars(found)


def test_an_exact_resume_goes_on_counting_the_episode(build, tmp_path):
    def config():
        return brief("PPO", "new", "multi", train_batch_size=8).callbacks(Tallies)

    first = build(config(), 1, exact_resume=True, verify_every=1)
    assert tallies(first)["steps"]
    first.save(str(tmp_path))
    newest = tallies(first)["newest"]
    for _ in range(3):
        first.train()
    resumed = build(config(), exact_resume=True)
    resumed.restore(str(tmp_path))
    assert tallies(resumed)["newest"] == newest
    for _ in range(3):
        resumed.train()
    assert tallies(resumed)["lengths"] == tallies(first)["lengths"] != []
    assert tallies(resumed)["steps"] == tallies(first)["steps"]
