"""For `exact_resume`: three or more Learners add up their gradients in a fixed order.

DDP sums a bucket of gradients at once, in an order that depends on each number's place in it. It
lays its buckets out anew after its first step, which a resumed run takes at another time.
"""

import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel

from rllib_ckpt.rllib import remote
from rllib_ckpt.rllib.options import options_of
from rllib_ckpt.rllib.ray_internals import compat
from rllib_ckpt.rllib.ray_types import Algorithm, Learner
from rllib_ckpt.rllib.runners import in_flight


def fix_order(algorithm: Algorithm) -> None:
    """After the build, and after a module is added. The sum of two has no order."""
    config = algorithm.config
    if not options_of(config).exact_resume or compat.is_asynchronous(algorithm):
        return
    if compat.is_new_stack(config) and config.num_learners > 2:
        in_flight.warn(algorithm, remote.on_learners(algorithm.learner_group, _add_hooks))


def _add_hooks(learner: Learner) -> str | None:
    """Returns why the order is not fixed, if it is not."""
    limit = None
    for module in learner.module.values():
        if isinstance(module, DistributedDataParallel):
            hooks = [hook for hook, _ in module._comm_hooks]
            if not hooks:
                module.register_comm_hook(module.process_group, _average_each)
            elif hooks != [_average_each]:
                limit = "your DDP communication hook sums the gradients of three or more Learners"
    return limit


def _average_each(
    group: dist.ProcessGroup, bucket: dist.GradBucket
) -> torch.futures.Future[torch.Tensor]:
    whole = bucket.buffer().div_(group.size())
    sums = [dist.all_reduce(each, group=group, async_op=True) for each in bucket.gradients()]
    for each in sums:
        each.wait()
    # A future must know of a GPU, to make its reader wait for the stream.
    done = torch.futures.Future[torch.Tensor](devices=[whole.device] if whole.is_cuda else None)
    done.set_result(whole)
    return done
