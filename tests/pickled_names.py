"""The names of this package that pickles import, each as `module:name` below `rllib_ckpt.`."""

import pickletools
import re

# Users' files hold these, so a name is never taken off this list.
BY_MODULE = {
    # Checkpoints. A user's subclass that is pickled by value names its bases.
    "rllib.classes": """
        PPO DQN SAC APPO IMPALA BC MARWIL CQL IQL TQC DreamerV3 RolloutWorker
        PPOTorchLearner DQNTorchLearner SACTorchLearner APPOTorchLearner IMPALATorchLearner
        MARWILTorchLearner CQLTorchLearner IQLTorchLearner TQCTorchLearner DreamerV3TorchLearner
        PPOTorchPolicy DQNTorchPolicy SACTorchPolicy APPOTorchPolicy ImpalaTorchPolicy
        MARWILTorchPolicy CQLTorchPolicy
    """,
    # A Tune trial is of Ray's own subclass, which is pickled by value and wraps each method.
    "rllib.algorithm": """
        AlgorithmMixin AlgorithmMixin.__init__ AlgorithmMixin.setup AlgorithmMixin.cleanup
        AlgorithmMixin.__getstate__ AlgorithmMixin.__setstate__
        AlgorithmMixin.get_state AlgorithmMixin.set_state AlgorithmMixin.set_weights
        AlgorithmMixin.save AlgorithmMixin.save_checkpoint AlgorithmMixin.save_to_path
        AlgorithmMixin.restore AlgorithmMixin.load_checkpoint AlgorithmMixin.restore_from_path
        AlgorithmMixin.add_module AlgorithmMixin.reset_config AlgorithmMixin.restore_env_runners
        AlgorithmMixin.get_ctor_args_and_kwargs
        AlgorithmMixin._create_local_replay_buffer_if_necessary
        AlgorithmMixin._report_class_trainable_checkpoint
        AlgorithmMixin._set_state AlgorithmMixin._state_but_learned AlgorithmMixin.log_result
        AlgorithmMixin.step AlgorithmMixin.remove_module AlgorithmMixin.add_policy
        AlgorithmMixin.evaluate
    """,
    # So is a remote Learner.
    "rllib.learner": """
        LearnerMixin LearnerMixin.build LearnerMixin.register_optimizer LearnerMixin.update
        LearnerMixin.after_gradient_based_update LearnerMixin.get_state LearnerMixin.set_state
        LearnerMixin.restore_from_path LearnerMixin._get_optimizer_state LearnerMixin._update
    """,
    "rllib.pickling.relinking": "linked",
    "rllib.user_state.data": "set_gradient",
    "rllib.networks.probe": "ProbeError",
    "transfer.loading.config": "make_connectors",
    "transfer.load_algorithm": "load_algorithm",
    "transfer.warm.warm_start": "warm_start",
    "evaluation.evaluate": "evaluate",
    "runs.tune": "TuneCallback",
    "runs.limits": "Watch",
    "runs.run": "Run",
    "rllib.policy": "PolicyMixin",
    "rllib.worker": "WorkerMixin",
    "rllib.ordering": "EpisodeId OrderedEpisode OrderedReplay SortedSet",
    "rllib.ray_internals.relinking": "linked",
    "rllib.parts.data": "set_gradient",
    "state.foreign": "ForeignFunction",
    "state.bytecode": "ForeignFunction",
    "verification.callback": "VerifyCallback",
    "cli.configuring": "LearnerWithOptimizer PolicyWithOptimizer",
    "api.resuming.joint_critic": "JointCriticCatalog JointEncoder",
    "rllib.optimizing": "LearnerWithOptimizer PolicyWithOptimizer",
    "rllib.sac_catalogs": "JointCriticCatalog JointEncoder OldStackSACCatalog SquashedGaussian",
    "rllib.migrated": "ClipRewards FloatObservations map_to map_as_on_old_stack",
    "rllib.old_input": "OldStackPreLearner",
    "api.resuming.config": "make_connectors",
    # The state of a Tune experiment, and the errors of its trials.
    "api.tune": "TuneCallback",
    "cli.pbt": "Budget Scheduler _Progress",
    "api.running.limits": "Watch",
    "errors": "CheckpointError UsageError Unavailable",
    "rllib.probe": "ProbeError",
    "storage.manifest": "DamageError",
    "serving.classes": "NeedsTrust",
    "serving.stock_classes": "NeedsTrust",
    "verification.report": "CheckFailed Report",
    "state.compare": "Difference",
    # After `from rllib_ckpt import load`, code that is pickled by value names the function's home.
    "api.diff": "diff",
    "api.enable": "enable",
    "api.load_algorithm": "load_algorithm",
    "api.evaluating.evaluate": "evaluate",
    "api.export": "export",
    "api.inspect": "inspect",
    "api.reusing.warm_start": "warm_start",
    "api.running.run": "Run",
    "api.verify": "verify",
    "reading.load": "load",
    "serving.policy": "load_policy Policy",
    "state.convert": "to_torch",
    "state.devices": "to_device",
    "testing": "assert_round_trip assert_resumes_exactly assert_pinned_actions",
}
PINNED = {f"{module}:{name}" for module, names in BY_MODULE.items() for name in names.split()}

# Pickles lie in files, as bytes in other pickles, and as hex in Tune's JSON.
_START = (b"\x80\x04\x95", b"\x80\x05\x95")
_HEX = re.compile(rb"\b800[45]95(?:[0-9a-f]{2}){9,}2e\b")


def assert_names_are_pinned(folder):
    names = names_in(folder)
    assert names and names <= PINNED, f"Keep out of pickles, or pin: {sorted(names - PINNED)}"


def names_in(folder):
    found = set()
    for file in (file for file in folder.rglob("*") if file.is_file()):
        data = file.read_bytes()
        if file.suffix == ".json":
            for text in _HEX.findall(data):
                found.update(_imports(bytes.fromhex(text.decode())))
        elif data.startswith(_START):
            found.update(_imports(data))
    return {name.removeprefix("rllib_ckpt.") for name in found if name.startswith("rllib_ckpt")}


def _imports(data):
    if b"rllib_ckpt" not in data:
        return
    pushed, memo = [None], []
    for op, argument, _ in pickletools.genops(data):
        if op.name == "MEMOIZE":
            memo.append(pushed[-1])
        elif op.name in ("BINGET", "LONG_BINGET"):
            pushed.append(memo[argument])
        elif op.name != "FRAME":
            if op.name == "STACK_GLOBAL":
                yield f"{pushed[-2]}:{pushed[-1]}"
            elif isinstance(argument, bytes) and argument.startswith(_START):
                yield from _imports(argument)
            pushed.append(argument)
