"""A Learner and a policy whose optimizer is `config.optimizer`: its "class", and its arguments.

Checkpoints refer to these by name.
"""

import contextlib
import io
import pkgutil
from typing import Any

from ray.rllib.utils import force_list

from rllib_ckpt.rllib.ray_internals import compat


class LearnerWithOptimizer(compat.Mixin):
    def configure_optimizers_for_module(self, module_id: str, config: Any = None) -> None:
        parameters = self.get_parameters(self.module[module_id])
        self.register_optimizer(
            module_id=module_id,
            optimizer=_optimizer(config, parameters),
            params=parameters,
            lr_or_lr_schedule=config.lr,
        )


class PolicyWithOptimizer(compat.Mixin):
    def optimizer(self) -> list[Any]:
        return [_optimizer(self.config, list(self.model.parameters()))]


def _optimizer(config: Any, parameters: list[Any]) -> Any:
    given = config["optimizer"].items()
    options: dict[str, Any] = {k: tuple(v) if isinstance(v, list) else v for k, v in given}
    lr = force_list(force_list(config["lr"])[0])[-1]  # a schedule's first value
    with contextlib.redirect_stdout(io.StringIO()):  # AdaBelief prints its change log
        return pkgutil.resolve_name(options.pop("class"))(parameters, lr=lr, **options)
