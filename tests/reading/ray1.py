"""Checkpoints in the layouts of Ray 1.4 and 1.10, with names that no longer import."""

import io
import json
import pickle

import numpy as np

from rllib_ckpt.reading.files.records import Record

PPO_POLICY = "ray.rllib.agents.ppo.ppo_torch_policy.PPOTorchPolicy"


class _Pickler(pickle._Pickler):
    """Writes a `Record` as the object that it stands for."""

    def save(self, obj, save_persistent_id=True):
        if not isinstance(obj, Record):
            return super().save(obj, save_persistent_id)
        self.write(pickle.GLOBAL + "{}\n{}\n".format(*obj.name.rsplit(".", 1)).encode())
        if obj.args is not None:
            self.save(obj.args)
            self.write(pickle.NEWOBJ)
        if obj.fields:
            self.save(obj.fields)
            self.write(pickle.BUILD)


def dumps(data):
    _Pickler(file := io.BytesIO(), 4).dump(data)
    return file.getvalue()


def box(size, **more):
    bound = np.full(size, np.inf, "float32")
    fields = {"dtype": bound.dtype, "_shape": (size,), "low": -bound, "high": bound}
    return Record("gym.spaces.box.Box", (), fields | more)


def discrete(n):
    return Record("gym.spaces.discrete.Discrete", (), {"n": n, "_shape": ()})


def mean_std_filter(count, mean, sum_of_squares):
    fields = {"_n": count, "_M": np.array(mean), "_S": np.array(sum_of_squares)}
    stats = Record("ray.rllib.utils.filter.RunningStat", (), fields)
    fields = {"demean": True, "destd": True, "clip": None, "rs": stats, "buffer": stats}
    return Record("ray.rllib.utils.filter.MeanStdFilter", (), fields)


def ppo_state(width=8, step=32):
    """CartPole, one shared hidden layer, and Adam's state as torch 1.12 had it."""
    rng = np.random.default_rng(width)
    weights = {}
    for layer, shape in [
        ("_logits", (2, width)),
        ("_hidden_layers.0", (width, 4)),
        ("_value_branch", (1, width)),
    ]:
        weights[f"{layer}._model.0.weight"] = rng.normal(size=shape).astype("float32")
        weights[f"{layer}._model.0.bias"] = rng.normal(size=shape[0]).astype("float32")
    state = {
        index: {"step": float(step), "exp_avg": value / 100, "exp_avg_sq": value**2}
        for index, value in enumerate(weights.values())
    }
    group = {"lr": 0.003, "betas": (0.9, 0.999), "eps": 1e-8, "weight_decay": 0, "amsgrad": False}
    group |= {"foreach": None, "params": list(state)}
    return {
        "weights": weights,
        "global_timestep": 512,
        "_optimizer_variables": [{"state": state, "param_groups": [group]}],
        "_exploration_state": {},
    }


def write(trial, states=None, cls=PPO_POLICY, observations=None, filter=None, iteration=2):
    """Returns the checkpoint's file."""
    states = states or {"default_policy": ppo_state()}
    fields = (Record(cls), observations or box(4), discrete(2), {})
    worker = {
        "filters": dict.fromkeys(states, filter or Record("ray.rllib.utils.filter.NoFilter", ())),
        "state": states,
        "policy_specs": dict.fromkeys(states, Record("ray.rllib.policy.policy.PolicySpec", fields)),
    }
    stats = {key: {"learner_stats": {"cur_kl_coeff": np.float64(0.05)}} for key in states}
    counters = {"num_steps_sampled": 512, "num_steps_trained": 512}
    counters |= {"num_agent_steps_sampled": 512, "num_steps_trained_this_iter": 64}
    shared = {"counters": counters, "info": {"learner": stats}, "timers": None}
    file = trial / f"checkpoint_{iteration:06}" / f"checkpoint-{iteration}"
    file.parent.mkdir(parents=True)
    file.write_bytes(dumps({"worker": dumps(worker), "train_exec_impl": shared}))
    metadata = {"iteration": iteration, "timesteps_total": 64, "ray_version": "1.10.0"}
    file.with_name(f"{file.name}.tune_metadata").write_bytes(dumps(metadata))
    return file


def write_1_4(trial, states, params, stats=None):
    """With the optimizers among the weights, and nothing else of a policy but in Tune's files."""
    bare = {
        key: state["weights"] | {"_optimizer_variables": state["_optimizer_variables"]}
        for key, state in states.items()
    }
    worker = {"filters": {}, "state": bare}
    learner = {key: {"learner_stats": stats or {}} for key in states}
    shared = {"counters": {"num_steps_sampled": 512}, "info": {"learner": learner}}
    file = trial / "checkpoint_000002" / "checkpoint-2"
    file.parent.mkdir(parents=True)
    file.write_bytes(dumps({"worker": dumps(worker), "train_exec_impl": shared}))
    (trial / "params.pkl").write_bytes(dumps(params))
    (trial / "params.json").write_text(json.dumps(params, default=_as_json))
    return file


def _as_json(record):
    if record.name.endswith("PolicySpec"):  # a named tuple
        return record.args
    return f"{record.name.rpartition('.')[2]}(...)"
