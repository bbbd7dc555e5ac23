import copy
import dataclasses
import functools
import subprocess
import sys
from collections import deque, namedtuple
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from torch import nn

import rllib_ckpt as rc
from tests import devices

other = devices.other


class Agent:
    def __init__(self, optimizer=torch.optim.Adam):
        torch.manual_seed(0)
        self.device = "cpu"
        self.net = nn.Sequential(nn.Linear(3, 4), nn.BatchNorm1d(4), nn.Linear(4, 1))
        self.scale = torch.full((1,), 2.0)
        self.log_alpha = torch.zeros(1, requires_grad=True)
        self.optimizer = optimizer([*self.net.parameters(), self.log_alpha], lr=0.01)
        self.schedule = torch.optim.lr_scheduler.ExponentialLR(self.optimizer, 0.9)
        self.me = self

    def learn(self):
        x = torch.arange(12.0).view(4, 3).sin().to(self.device)
        self.optimizer.zero_grad()
        self.loss = ((self.net(x) * self.scale + self.log_alpha - 1) ** 2).mean()
        self.loss.backward()
        self.optimizer.step()
        self.schedule.step()
        return self.loss.item()


@pytest.mark.parametrize(
    "optimizer",
    [
        torch.optim.Adam,
        torch.optim.NAdam,
        torch.optim.RMSprop,
        functools.partial(torch.optim.SGD, momentum=0.9),
        functools.partial(torch.optim.Adam, fused=True),
    ],
)
def test_an_agent_learns_on_as_if_it_had_stayed(other, optimizer):
    agent, stayed = Agent(optimizer), Agent(optimizer)
    for device in ["cpu", other, "cpu"]:
        assert rc.to_device(agent, device) is agent
        bound = agent.optimizer.param_groups[0]["params"]
        assert list(map(id, bound)) == list(map(id, [*agent.net.parameters(), agent.log_alpha]))
        assert {t.device.type for t in [*bound, *agent.net.buffers(), agent.scale]} == {device}
        for _ in range(2):
            assert agent.learn() == pytest.approx(stayed.learn(), rel=1e-3)


def test_gradients_move_and_step_stays_on_the_cpu(other):
    agent = Agent()
    agent.learn()
    grad = agent.log_alpha.grad.clone()
    saved = copy.deepcopy(agent.optimizer.state_dict())
    rc.to_device([agent, saved], other)
    assert agent.log_alpha.grad.device.type == other
    assert torch.equal(agent.log_alpha.grad.cpu(), grad)
    for state in [*agent.optimizer.state.values(), *saved["state"].values()]:
        assert (state["step"].device.type, state["exp_avg"].device.type) == ("cpu", other)


def test_a_capturable_optimizer_from_a_gpu_steps_on_the_cpu():
    agent = Agent()
    agent.learn()
    agent.optimizer.param_groups[0]["capturable"] = True
    rc.to_device(agent, "cpu").learn()
    assert agent.optimizer.state[agent.log_alpha]["step"] == 2


def test_every_kind_of_holder_is_entered(other):
    @dataclasses.dataclass(frozen=True, slots=True)
    class Slotted:
        value: torch.Tensor

    t = torch.ones(2)
    boxed = np.empty(1, object)
    boxed[0] = t
    holders = {
        "list": ([t], lambda h: h[0]),
        "tuple": (((t,),), lambda h: h[0][0]),
        "named": (namedtuple("Pair", "a b")(1, t), lambda h: h.b),
        "deque": (deque([t], maxlen=1), lambda h: h[0]),
        "set": ({t}, lambda h: next(iter(h))),
        "frozenset": (frozenset([t]), lambda h: next(iter(h))),
        "key": ({t: 1}, lambda h: next(iter(h))),
        "slots": (Slotted(t), lambda h: h.value),
        "array": (boxed, lambda h: h[0]),
        "partial": (functools.partial(lambda x: x, t), lambda h: h()),
        "method": (Slotted(t).__getstate__, lambda h: h.__self__.value),
    }
    found = {name: get(holder) for name, (holder, get) in rc.to_device(holders, other).items()}
    assert {name: t.device.type for name, t in found.items()} == dict.fromkeys(holders, other)
    assert len(set(map(id, found.values()))) == 1


def test_a_bare_tensor_is_returned_and_left_alone(other):
    t = torch.ones(2)
    assert (rc.to_device(t, other).device.type, t.device.type) == (other, "cpu")


def test_a_long_chain_does_not_overflow_the_stack(other):
    head = tail = SimpleNamespace(value=torch.ones(1))
    for _ in range(5000):
        head = SimpleNamespace(next=head)
    rc.to_device(head, other)
    assert tail.value.device.type == other


def test_tied_weights_and_aliases_stay_shared(other):
    net = nn.Sequential(nn.Linear(2, 2), nn.Linear(2, 2))
    net[1].weight = net[0].weight
    net.alias = net[0].bias.detach()
    for device in [other, "cpu"]:
        rc.to_device(net, device)
        assert net[1].weight is net[0].weight
        net.alias.add_(1)
        assert torch.equal(net[0].bias.cpu(), net.alias.cpu())


def test_views_stay_views_and_keep_their_values(other):
    def views():
        base = torch.arange(12.0).view(3, 4)
        return [base, base.t(), base[1], base[2], base[:, 1]]

    moved, stayed = rc.to_device(views(), other), views()
    moved[2].add_(100)
    stayed[2].add_(100)
    torch.testing.assert_close(rc.to_device(moved, "cpu"), stayed)


def test_remembered_devices_keep_their_form_and_other_text_is_left(other):
    class Holder:
        _device = "cpu"

    holder = Holder()
    vars(holder).update(device="cuda:1", where=torch.device("cuda"), devices=["cuda:0"])
    vars(holder).update(kwargs={"device": 0}, name="cpu", device_note="cpu only", num_devices=1)
    rc.to_device(holder, other)
    assert vars(holder) == {
        **{"device": other, "where": torch.device(other), "devices": [other], "_device": other},
        **{"kwargs": {"device": torch.device(other)}},
        **{"name": "cpu", "device_note": "cpu only", "num_devices": 1},
    }
    assert Holder._device == "cpu"


def test_an_optimizer_out_of_reach_stays_bound_and_hooks_stay(other):
    net = nn.Linear(1, 1, bias=False)
    net.weight.register_hook(lambda grad: grad * 3)
    before, optimizer = net.weight.item(), torch.optim.SGD(net.parameters(), lr=1)
    rc.to_device(net, other).weight.sum().backward()
    optimizer.step()
    assert net.weight.item() == pytest.approx(before - 3)


def test_a_scripted_module_gives_the_same_outputs(other):
    net = torch.jit.script(nn.Sequential(nn.BatchNorm1d(2), nn.Linear(2, 3)).eval())
    x = torch.randn(4, 2)
    expected = net(x)
    for device in [other, "cpu"]:
        rc.to_device(net, device)
        assert {t.device.type for t in net.state_dict().values()} == {device}
        torch.testing.assert_close(net(x.to(device)).cpu(), expected)


def test_a_recurrent_module_uses_its_moved_weights(other):
    net, x = nn.LSTM(2, 3), torch.randn(4, 2)
    optimizer, expected = torch.optim.SGD(net.parameters(), lr=1), net(x)[0].detach()
    rc.to_device([net, optimizer], other)
    assert {weight.device.type for weight in net._flat_weights} == {other}
    rc.to_device([net, optimizer], "cpu")  # torch has no recurrent kernels for `lazy`
    torch.testing.assert_close(net(x)[0], expected)
    net(x)[0].sum().backward()
    optimizer.step()
    assert not torch.allclose(net(x)[0], expected)


@pytest.mark.parametrize("device", ["cuda:99", "gpu", None])
def test_a_missing_device_is_an_error_and_nothing_moves(device):
    agent = Agent()
    with pytest.raises(rc.CheckpointError, match=r"not available.*This machine has: cpu"):
        rc.to_device(agent, device)
    assert (agent.device, agent.scale.device.type) == ("cpu", "cpu")


def test_a_tensor_that_cannot_move_stops_all_from_moving(other):
    agent = Agent()
    agent.empty = torch.empty(1, device="meta")
    with pytest.raises(rc.CheckpointError, match="nothing was moved"):
        rc.to_device(agent, other)
    assert {agent.device, *(p.device.type for p in agent.net.parameters())} == {"cpu"}


def test_it_needs_no_ray():
    code = (
        "import sys, rllib_ckpt; rllib_ckpt.to_device([], 'cpu'); assert 'ray' not in sys.modules"
    )
    subprocess.run([sys.executable, "-c", code], check=True)
