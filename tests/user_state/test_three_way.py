"""The table of the merge, on drawn state, training changes and edits."""

import copy
import dataclasses
import random
import re
import types

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from rllib_ckpt.rllib.pickling import pickler
from rllib_ckpt.rllib.user_state import baseline, changes, scopes
from rllib_ckpt.state.compare import compare
from rllib_ckpt.state.convert import copy_of
from rllib_ckpt.state.renaming import Renaming


@dataclasses.dataclass
class Data:
    a: object = None
    b: object = None
    c: object = None


@dataclasses.dataclass(slots=True)
class Slotted:
    a: object = None
    b: object = None
    c: object = None


class Plain:
    def __init__(self, **fields):
        vars(self).update(fields)


class Owner(Plain):
    pass


LEAVES = {
    "int": lambda n: n,
    "float": lambda n: n / 4,
    "text": lambda n: f"stage {n}",
    "optional": lambda n: n or None,
    "list": lambda n: [n, "a"] + [0.5] * n,
    "set": lambda n: {n, "a"},
    "array": lambda n: np.float32([n, 1]),
    "wider array": lambda n: np.zeros(n + 1),
    "tensor": lambda n: torch.tensor([n, 7]),
}
HOLDERS = {"dict": dict, "dataclass": Data, "slots": Slotted, "object": Plain}
FIRST, LEARNED, EDITED = 0, 1, 2


@dataclasses.dataclass(frozen=True)
class Leaf:
    kind: str
    is_trained: bool
    is_edited: bool


def fields(values):
    return st.dictionaries(st.sampled_from("abc"), values, min_size=1)


leaves = st.builds(Leaf, st.sampled_from(sorted(LEAVES)), st.booleans(), st.booleans())
nodes = st.recursive(
    leaves, lambda inner: st.tuples(st.sampled_from(sorted(HOLDERS)), fields(inner)), max_leaves=10
)


def made(node, choose):
    if isinstance(node, Leaf):
        return LEAVES[node.kind](choose(node))
    return HOLDERS[node[0]](**{key: made(each, choose) for key, each in node[1].items()})


def train(holder, parts, rebinds):
    """In place, or with new objects for the old ones."""
    for key, node in parts.items():
        if isinstance(node, Leaf) and not node.is_trained:
            continue
        if isinstance(node, Leaf) or rebinds:
            value = made(node, lambda leaf: LEARNED if leaf.is_trained else FIRST)
            holder.update({key: value}) if type(holder) is dict else setattr(holder, key, value)
        else:
            train(holder[key] if type(holder) is dict else getattr(holder, key), node[1], rebinds)


def conflicts(parts, path="Owner"):
    for key, node in parts.items():
        if not isinstance(node, Leaf):
            yield from conflicts(node[1], f"{path}.{key}")
        elif node.is_trained and node.is_edited:
            yield f"{path}.{key}"


def built(owner, seed="1", **given):
    home, owners = types.SimpleNamespace(), {"callbacks/Owner": owner}
    baseline.record(scope := scopes.Scope(home, owners, True, lambda: given, seed=seed))
    return scope


def resumed(then, now):
    saved = pickler.loads(pickler.dumps(copy_of(changes.take(then))))
    found = changes.review(now, saved)
    changes.put(now, saved)
    return [each for each in found if each.outcome != "restored"]


@settings(max_examples=150)
@given(fields(nodes), st.booleans(), st.booleans())
def test_each_leaf_follows_the_table(parts, rebinds, is_running):
    def owner(choose):
        return Owner(**{key: made(node, choose) for key, node in parts.items()})

    then = built(saving := owner(lambda leaf: FIRST))
    now = built(restoring := owner(lambda leaf: EDITED if leaf.is_edited else FIRST))
    train(saving, parts, rebinds)
    if is_running:
        train(restoring, parts, rebinds=False)
    found = resumed(then, now)
    expected = owner(lambda leaf: EDITED if leaf.is_edited else LEARNED * leaf.is_trained)
    assert compare(expected, restoring) == []
    assert {each.name for each in found if "saved" in each.detail} == set(conflicts(parts))


def test_a_conflict_names_all_three_values():
    then, now = built(saving := Owner(t={"bar": 0.5})), built(Owner(t={"bar": 0.7}))
    saving.t["bar"] = 0.125
    (found,) = resumed(then, now)
    assert (found.name, found.detail) == (
        "Owner.t.bar",
        "first 0.5, saved 0.125, now 0.7, which is used",
    )


def test_keys_come_and_go_with_training_and_with_the_script():
    then = built(saving := Owner(t={"used": 0, "retired": 0, "popped": 0, (1, 2): 0}))
    now = built(restoring := Owner(t={"used": 0, "added": 9, "popped": 0, (1, 2): 5}))
    saving.t.update(used=1, gained=2)
    del saving.t["popped"]
    resumed(then, now)
    assert restoring.t == {"used": 1, "gained": 2, "added": 9, (1, 2): 5}


def test_an_edit_stays_out_of_the_object_that_a_reference_has_moved_to():
    def owner(easy):
        stages = {"easy": {"bar": easy}, "hard": {"bar": 200}}
        return Owner(stage=stages["easy"], stages=stages)

    then, now = built(saving := owner(10)), built(restoring := owner(20))
    saving.stage = saving.stages["hard"]
    resumed(then, now)
    assert restoring.stages == {"easy": {"bar": 20}, "hard": {"bar": 200}}
    assert restoring.stage is restoring.stages["hard"]


def test_an_object_under_two_names_gets_the_edit_and_keeps_its_count():
    def owner(bar):
        return Owner(one=(helper := Plain(n=0, bar=bar)), all=[helper])

    then, now = built(saving := owner(5)), built(restoring := owner(6))
    saving.one.n = 3
    resumed(then, now)
    assert vars(restoring.one) == {"n": 3, "bar": 6} and restoring.all[0] is restoring.one


@pytest.mark.parametrize(
    "first, edited",
    [
        ([1 / 3] * 2, [1 / 3] * 3),
        (re.compile("a"), re.compile("b")),
        (torch.float16, torch.float32),
        (np.zeros(2), np.zeros(2, "f")),
        (np.linspace(0, 1, 7), np.linspace(0, 2, 7)),
    ],
)
def test_any_kind_of_constant_beside_a_counter(first, edited):
    then = built(saving := Owner(t={"n": 0, "constant": first}))
    saving.t["n"] = 1
    resumed(then, built(restoring := Owner(t={"n": 0, "constant": edited}), setting=2))
    assert restoring.t["n"] == 1 and restoring.t["constant"] is edited


def test_another_setting_costs_nothing_that_began_with_a_draw():
    then = built(saving := Owner(elo=1000 + random.random()))
    saving.elo += 100
    resumed(then, built(restoring := Owner(elo=1000 + random.random()), lr=2))
    assert restoring.elo == saving.elo


def test_a_class_default_is_a_first_value():
    def owner(start):
        return type("Owner", (), {"eps": start, "steps": 0, "t": {"n": 0, "bar": start}})()

    then, now = built(saving := owner(1.0)), built(restoring := owner(0.5))
    saving.eps, saving.steps, saving.t = 0.25, 7, {**saving.t, "n": 1}
    resumed(then, now)
    assert (restoring.eps, restoring.steps, restoring.t) == (0.5, 7, {"n": 1, "bar": 0.5})


def drawn():
    net, target = torch.nn.Linear(2, 2), torch.nn.Linear(2, 2)
    helper = Plain(net=net, target=target, adam=torch.optim.Adam(net.parameters(), lr=0.1))
    return Owner(helper=helper, table=np.random.rand(9), rng=random.Random())


@pytest.mark.parametrize("given", [{}, {"lr": 2}])
def test_what_each_build_draws_anew_is_no_edit(given):
    then, now = built(saving := drawn(), seed=""), built(restoring := drawn(), seed="", **given)
    saving.table += saving.rng.random()
    saving.helper.net(torch.ones(2)).sum().backward()
    saving.helper.adam.step()
    assert resumed(then, now) == [] and compare(saving, restoring) == []
    assert restoring.helper.net.bias.grad.tolist() == [1, 1]


@pytest.mark.parametrize("is_edited", [False, True])
def test_the_order_of_a_set_is_no_edit_of_a_seeded_script(is_edited):
    def owner(names):
        return Owner(t={"pool": list(names), "next": names[0]})

    then = built(saving := owner("abc"))
    saving.t.update(pool=["c", "d"], next="c")
    resumed(then, built(restoring := owner("bax" if is_edited else "bac")))
    assert restoring.t == (owner("bax") if is_edited else saving).t


def test_another_setting_costs_no_list_that_was_made_from_a_set():
    then = built(saving := Owner(pool=["a", "b"], typed=["a", "b"]))
    saving.pool.append("c")
    resumed(then, built(restoring := Owner(pool=["b", "a"], typed=["b", "a"]), lr=2))
    assert vars(restoring) == {"pool": ["a", "b", "c"], "typed": ["b", "a"]}


def test_an_edited_rate_reaches_an_optimizer_that_keeps_its_moments():
    then, restoring = built(saving := drawn()), drawn()
    restoring.helper.adam.param_groups[0]["lr"] = 0.5
    saving.helper.net(torch.ones(2)).sum().backward()
    saving.helper.adam.step()
    resumed(then, built(restoring))
    adam = restoring.helper.adam
    assert adam.param_groups[0]["lr"] == 0.5 and adam.state[restoring.helper.net.bias]["step"] == 1


def test_a_function_beside_a_counter_is_the_scripts_own():
    def owner(scale):
        return Owner(t={"n": 0, "reward": lambda x: x * scale, "terms": [lambda: scale]})

    then, now = built(saving := owner(1.0)), built(restoring := owner(3.0))
    saving.t["n"] = 4
    resumed(then, now)
    assert (restoring.t["n"], restoring.t["reward"](2), restoring.t["terms"][0]()) == (4, 6, 3)


@pytest.mark.parametrize(
    "renamed",
    [
        {"Owner.wins": "Owner.victories", "Plain.n": "Plain.m"},
        {"Owner.wins": "Owner.victories", "Owner.helper.n": "Owner.helper.m"},
        {"wins": "victories", "n": "m"},
    ],
)
def test_a_renamed_attribute_is_refused_until_it_is_mapped(renamed):
    then = built(saving := Owner(wins=0, helper=Plain(n=0)))
    saving.wins, saving.helper.n = 3, 4
    found = changes.review(built(Owner(victories=0, helper=Plain(m=0))), changes.take(then))
    assert [pair for each in found if each.refusal for pair in each.renamed] == [
        ("Owner.wins", "Owner.victories"),
        ("Owner.helper.n", "Owner.helper.m"),
    ]
    with Renaming(renamed).in_force():
        found = resumed(then, built(restoring := Owner(victories=0, helper=Plain(m=0))))
    assert found == [] and compare(restoring, Owner(victories=3, helper=Plain(m=4))) == []


def test_what_starts_fresh_keeps_the_value_of_the_build():
    first = Owner(wins=0, t={"a": 0, "b": 0})
    then, now = built(saving := copy.deepcopy(first)), built(restoring := first)
    vars(saving).update(wins=3, t={"a": 1, "b": 2}, later=5)
    with Renaming(start_fresh=("Owner.wins", "*.t.b", "later")).in_force():
        resumed(then, now)
    assert vars(restoring) == {"wins": 0, "t": {"a": 1, "b": 0}}
