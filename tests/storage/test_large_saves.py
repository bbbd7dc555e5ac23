"""Saves of networks that are large enough for direct writes and for a later search for NaN."""

import pickle
import threading

import numpy as np
import pytest
import torch

import rllib_ckpt as rc
from rllib_ckpt.rllib.pickling import pickler
from rllib_ckpt.state import divergence
from rllib_ckpt.storage import files
from rllib_ckpt.storage.files import FolderSink, MemorySink
from tests.configs import STACKS, optimizer_of, same, weights_of
from tests.rllib.test_in_place import wide


@pytest.mark.parametrize("through_memory", [False, True])
def test_large_arrays_go_to_the_disk_from_wherever_they_lie(tmp_path, monkeypatch, through_memory):
    def direct(descriptor, view, digest, write=files._direct):
        places.append(files.address_of(view) % 4096)
        return write(descriptor, view, digest)

    places = []
    monkeypatch.setattr(files, "_direct", direct)
    block = np.random.default_rng(0).integers(0, 256, 9_000_000, np.uint8)
    state = {"text": "x" * 70_000, "arrays": [block[start:] for start in (0, 1, 5, 4095)]}
    folder, memory = FolderSink(str(tmp_path), durable=True), MemorySink()
    pickler.write(memory if through_memory else folder, "state.pkl", state)
    folder.add(memory.files)
    assert places == [0] * (1 if through_memory else 4)
    data = (tmp_path / "state.pkl").read_bytes()
    for found in (pickle.loads(data), rc.load(tmp_path / "state.pkl")):
        np.testing.assert_equal(found, state)
    for (start, length), array in zip(
        folder.entries["state.pkl"]["arrays"], state["arrays"], strict=True
    ):
        assert data[start : start + length] == array.tobytes()


@pytest.mark.parametrize("stack", STACKS)
def test_stock_rllib_opens_them_also_after_an_export(build, stack, tmp_path):
    (saved := build(wide(stack), 1)).save(tmp_path / "ours")
    rc.export(tmp_path / "ours", tmp_path / "plain", format="rllib")
    for name in ("plain", "ours") if stack == "new" else ("plain",):
        (stock := build(wide(stack), stock=True)).restore(str(tmp_path / name))
        assert same(weights_of(stock), weights_of(saved))


def weight_of(algorithm, choose):
    return choose(optimizer_of(algorithm).param_groups[0]["params"], key=torch.numel).data.view(-1)


@pytest.mark.parametrize("stack", STACKS)
@pytest.mark.parametrize("choose", [min, max])
def test_a_background_save_judges_the_weights_that_it_saved(
    build, stack, choose, tmp_path, monkeypatch, said
):
    def held_back(search, non_finite=divergence.LaterSearch.non_finite):
        assert changed.wait(30)
        changed.clear()
        return non_finite(search)

    def save_and_set(folder, value):
        algorithm.save(folder)
        weight_of(algorithm, choose)[-1] = value
        changed.set()
        algorithm._ckpt.writer.wait()

    changed = threading.Event()
    monkeypatch.setattr(divergence.LaterSearch, "non_finite", held_back)
    algorithm = build(wide(stack), 1, background=True)
    save_and_set(tmp_path / "good", torch.nan)
    assert said() == [] and rc.verify(tmp_path / "good").ok
    with pytest.raises(rc.CheckpointError, match="NaN or Inf"):
        save_and_set(tmp_path / "good", torch.nan)
    save_and_set(tmp_path / "bad", 0.0)
    assert "No resume will choose this save" in said()[-1]
    assert rc.verify(tmp_path).newest_good == [str(tmp_path / "good")]
    algorithm.restore(tmp_path / "bad")
    assert said()[-1].startswith("The restored default_policy/")


@pytest.mark.parametrize("stack", STACKS)
def test_training_does_not_wait_for_the_search_of_large_weights(
    build, stack, tmp_path, monkeypatch
):
    def noted(weight, trains, is_non_finite=divergence.is_non_finite):
        if weight.numel() > 10**5:
            threads.append(threading.current_thread())
        return is_non_finite(weight, trains)

    threads = []
    monkeypatch.setattr(divergence, "is_non_finite", noted)
    (algorithm := build(wide(stack), 1, background=True)).save(tmp_path)
    algorithm.stop()
    assert len(threads) == 2 and threading.main_thread() not in threads
