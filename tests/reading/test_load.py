"""`load` on honest files."""

import collections
import json
import pickle
import subprocess
import sys
import zlib

import cloudpickle
import numpy as np
import pytest
import torch

import rllib_ckpt as rc
from rllib_ckpt.errors import UsageError
from rllib_ckpt.reading.files.records import Record
from rllib_ckpt.state.compare import compare
from tests.configs import as_another_python
from tests.devices import other  # noqa: F401
from tests.reading import files
from tests.reading.files import FORMATS, Agent


@pytest.fixture
def load(tmp_path):
    def load(content, **options):
        (tmp_path / "params.pkl").write_bytes(content)  # one name, whatever the format
        return rc.load(tmp_path / "params.pkl", **options)

    return load


@pytest.mark.parametrize("trusted", [False, True])
@pytest.mark.parametrize("name", FORMATS)
def test_every_leaf_comes_back_as_it_was(load, name, trusted):
    write, find = FORMATS[name]
    data = {**files.plain(), **files.arrays(), **files.tensors()}
    loaded = find(load(write(data), trusted=trusted))
    assert compare(data, loaded) == []
    assert loaded["default"].default_factory is list
    assert loaded["parameter"].requires_grad
    assert loaded["float32"].flags.writeable


@pytest.mark.parametrize("name", ["torch zip", "torch legacy"])
def test_shared_storage_stays_shared(load, name):
    loaded = load(FORMATS[name][0](files.tensors()))
    loaded["base"][1, 0] = -1
    assert loaded["view"][0, 0] == -1


def test_shared_values_and_cycles(load):
    array = np.arange(3)
    data = {"a": array, "b": array, "other": np.arange(2)}
    data["self"] = data
    loaded = load(pickle.dumps(data))
    assert loaded["a"] is loaded["b"]
    assert loaded["self"] is loaded
    assert loaded["other"].tolist() == [0, 1]


def test_large_buffers(load):
    data = {"array": np.arange(2**19), "bytes": bytearray(b"ab" * 2**20), "after": 1}
    loaded = load(pickle.dumps(data, 5))
    assert compare(data, loaded) == []
    assert type(loaded["array"]) is np.ndarray
    assert loaded["array"].flags.writeable


def test_tensors_without_a_storage_class_or_with_attributes(load):
    noted = torch.ones(2)
    noted.note = "kept"
    data = [torch.tensor([1, 2], dtype=torch.uint16), noted, torch.tensor([1j]).conj()]
    loaded = load(files.torch_save(data))
    assert compare(data, loaded) == []
    assert loaded[1].note == "kept"


def test_old_joblib_zlib_file(load):
    body = pickle.dumps({"a": np.arange(3)}, 2)
    loaded = load(b"ZF" + hex(len(body)).ljust(19).encode() + zlib.compress(body))
    assert loaded["a"].tolist() == [0, 1, 2]


def test_python_2_pickle(load):
    content = (
        b"cnumpy.core.multiarray\n_reconstruct\np1\n(cnumpy\nndarray\np2\n(I0\ntS'b'\ntRp3\n(I1\n"
        b"(I2\ntcnumpy\ndtype\np4\n(S'u1'\nI0\nI1\ntRp5\n(I3\nS'|'\nNNNI-1\nI-1\nI0\ntbI00\n"
        b"S'\\xff\\x01'\ntbp6\n0(g3\ng5\nc__builtin__\nset\n((I1\nltRl."
    )
    array, dtype, numbers = load(content)
    assert (array.tolist(), dtype, numbers) == ([255, 1], np.uint8, {1})


def test_safetensors_and_npz(tmp_path):
    from safetensors.torch import save_file

    weights = {"w": torch.rand(2, 3), "half": torch.ones(2).bfloat16(), "n": torch.tensor([1])}
    save_file(weights, tmp_path / "a")
    np.savez_compressed(tmp_path / "b.npz", w=weights["w"].numpy().T)
    assert compare(weights, rc.load(tmp_path / "a")) == []
    assert compare({"w": weights["w"].numpy().T}, rc.load(tmp_path / "b.npz")) == []


def test_rllibs_msgpack_mode(load):
    import msgpack

    array = {b"nd": True, b"type": "<f4", b"kind": b"", b"shape": [1], b"data": b"\0\0\x80?"}
    loaded = load(msgpack.packb({None: {"weight": array}, 0: 1}))
    assert compare({None: {"weight": np.ones(1, "float32")}, 0: 1}, loaded) == []


def test_an_object_becomes_a_record(load):
    agent = Agent()
    record = load(pickle.dumps(agent))
    assert isinstance(record, Record)
    assert record.name == "tests.reading.files.Agent"
    assert record["steps"] == 7
    assert torch.equal(record["net"]["_parameters"]["weight"], agent.net.weight)
    assert repr(record) == "<tests.reading.files.Agent(net, device, steps)>"


def test_a_record_keeps_arguments_items_and_an_embedded_class(load):
    class Batch(dict):
        pass

    batch = Batch(obs=1)
    batch.count = 2
    record, point = load(cloudpickle.dumps([batch, collections.namedtuple("P", "x y")(3, 4)]))
    assert (record.items, record["count"], point.args) == ({"obs": 1}, 2, (3, 4))
    assert record.name.endswith("Batch")
    assert record["__class__"].embedded


WRITERS = {
    "pickle": files.pickled,
    "zip": files.torch_save,
    "legacy": lambda d, where: files.torch_save(d, where, _use_new_zipfile_serialization=False),
}


@pytest.mark.parametrize("location", ["cuda:0", "mps:0"])
@pytest.mark.parametrize("writer", WRITERS)
def test_a_snapshot_from_a_gpu_opens_on_the_cpu(load, writer, location):
    agent = Agent()
    content = WRITERS[writer](agent, location)
    assert location.encode() in content
    assert torch.equal(load(content)["net"]["_parameters"]["bias"], agent.net.bias)
    real = load(content, trusted=True)
    assert real.device == torch.device("cpu")
    assert torch.equal(real.net(torch.ones(3)), agent.net(torch.ones(3)))


@pytest.mark.parametrize("writer", WRITERS)
def test_tensors_land_on_the_device_asked_for(load, writer, other):  # noqa: F811
    agent = Agent()
    content = WRITERS[writer](agent, "cuda:0")
    bias = load(content, device=other)["net"]["_parameters"]["bias"]
    assert bias.device.type == other
    assert torch.equal(bias.cpu(), agent.net.bias)
    real = load(content, device=other, trusted=True)
    assert real.net(torch.ones(3, device=real.device)).device.type == other


def test_a_device_that_is_not_there(load):
    with pytest.raises(UsageError, match="cuda:99"):
        load(pickle.dumps(1), device="cuda:99")


def test_trusted_names_every_class_that_it_cannot_import(load):
    content = b"(cgone.envs\nMaze\n)Rctests.reading.files\nRenamed\nl."
    with pytest.raises(rc.CheckpointError, match=r"(?s)gone\.envs\.Maze.*files\.Renamed"):
        load(content, trusted=True)


def test_trusted_runs_embedded_code_of_this_python_only(load):
    def double(x):
        return abs(x) * 2

    content = cloudpickle.dumps(double)
    assert load(content, trusted=True)(-2) == 4
    with pytest.raises(rc.CheckpointError, match=r"double.*another Python"):
        load(as_another_python(content, double), trusted=True)


def test_stable_baselines3_zip(tmp_path):
    stable_baselines3 = pytest.importorskip("stable_baselines3")
    model = stable_baselines3.PPO("MlpPolicy", "CartPole-v1", policy_kwargs={"net_arch": [4]})
    model.save(tmp_path / "model.zip")
    loaded = rc.load(tmp_path / "model.zip")
    assert compare(model.policy.state_dict(), loaded["policy.pth"]) == []
    assert loaded["data"]["action_space"]["n"] == 2
    assert rc.load(tmp_path / "model.zip", trusted=True)["data"]["action_space"].n == 2


def test_a_folder_of_another_library(tmp_path):
    (tmp_path / "params.pkl").write_bytes(pickle.dumps({"a": 1}))
    (tmp_path / "variant.json").write_text('{"lr": 0.1}')
    (tmp_path / "progress.csv").write_text("loss,epoch\n1,2\n")
    (tmp_path / "result.json").write_text('{"a": 1}\n{"a": 2}\n')
    assert rc.load(tmp_path) == {"params.pkl": {"a": 1}, "variant.json": {"lr": 0.1}}


def test_wrong_paths(tmp_path):
    with pytest.raises(UsageError, match="does not exist"):
        rc.load(tmp_path / "nothing")
    with pytest.raises(UsageError, match="holds no checkpoint"):
        rc.load(tmp_path)
    (tmp_path / "a.pt").write_text("version https://git-lfs.github.com/spec/v1\n")
    with pytest.raises(rc.CheckpointError, match="git lfs pull"):
        rc.load(tmp_path / "a.pt")


def test_arrays_need_neither_ray_nor_torch(tmp_path):
    (tmp_path / "a.pkl").write_bytes(
        b"(cray.rllib\nPolicy\n" + pickle.dumps(np.ones(2), 0)[:-1] + b"l."
    )
    script = (
        "import sys, rllib_ckpt; data = rllib_ckpt.load(sys.argv[1]);"
        "print(data[1].sum(), {'ray', 'torch'} & set(sys.modules))"
    )
    output = subprocess.check_output([sys.executable, "-c", script, tmp_path / "a.pkl"], text=True)
    assert output == "2.0 set()\n"


def test_published_files_have_the_stated_sums(samples):
    index = json.loads((samples / "public" / "index.json").read_text())
    assert index
    for entry in index:
        node = rc.load(samples / "public" / entry["name"] / entry["weights_file"])
        rest = entry["weight"].removesuffix("/<args>/0").lstrip("/")
        while rest:  # keys may hold slashes themselves
            keys = node.fields if isinstance(node, Record) else node
            key = next(key for key in keys if f"{rest}/".startswith(f"{key}/"))
            node, rest = node[key], rest[len(key) + 1 :]
        weight = torch.as_tensor(node).detach().double()
        assert list(weight.shape) == entry["shape"]
        assert weight.sum().item() == pytest.approx(entry["sum_float64"], abs=1e-9)
