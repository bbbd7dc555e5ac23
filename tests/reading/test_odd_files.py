"""Good files that look damaged, and bad ones that look good."""

import io
import pickle
import traceback
import zipfile
import zlib

import pytest
import safetensors.torch
import torch

import rllib_ckpt as rc
from rllib_ckpt.reading.catalog.summary import summarise
from tests.reading import ray1
from tests.reading.litter import POINTER, SIDECAR

DTYPES = """
    float8_e4m3fn float8_e4m3fnuz float8_e5m2 float8_e5m2fnuz float8_e8m0fnu float4_e2m1fn_x2
    complex64 bfloat16 uint16 uint64 int8 bool
""".split()  # noqa: SIM905


@pytest.mark.parametrize("name", DTYPES)
def test_safetensors_of_each_type(name, tmp_path):
    if not hasattr(torch, name):
        pytest.skip("This torch lacks the type.")
    saved = torch.ones(2, 16, dtype=torch.uint8).view(getattr(torch, name))
    safetensors.torch.save_file({"w": saved}, file := tmp_path / "a")
    loaded = rc.load(file)["w"]
    assert (loaded.dtype, loaded.shape) == (saved.dtype, saved.shape)
    assert torch.equal(loaded.view(torch.uint8), saved.view(torch.uint8))
    assert summarise(file)["modules"]["."]["dtypes"] == [name] and rc.diff(file, file) == []


@pytest.mark.ray_version
def test_a_type_that_this_torch_lacks_is_not_called_damage(tmp_path, monkeypatch):
    saved = {"w": torch.ones(2, 16, dtype=torch.uint8).view(torch.float8_e4m3fn)}
    safetensors.torch.save_file(saved, tmp_path / "a.safetensors")
    torch.save(saved, tmp_path / "a.pt")
    monkeypatch.delattr(torch, "float8_e4m3fn")
    for file in tmp_path.iterdir():
        with pytest.raises(rc.CheckpointError, match=r"^The file holds float8_e4m3fn.*newer torch"):
            rc.load(file)


@pytest.mark.parametrize("trusted", [False, True])
@pytest.mark.parametrize("module", ["torch", "torch.cuda"])
@pytest.mark.parametrize("kind, dtype", [("Float", torch.float32), ("Long", torch.int64)])
def test_a_pickle_of_torch_0_4(kind, dtype, module, trusted, tmp_path):
    numbers = pickle.dumps(torch.arange(3, dtype=dtype).tolist(), 0)[:-1].decode()
    storage = f"c{module}\n{kind}Storage\n({numbers}tR"
    (tmp_path / "a").write_text(f"ctorch._utils\n_rebuild_tensor\n({storage}I1\n(I2\nt(I1\nttR.")
    loaded = rc.load(tmp_path / "a", trusted=trusted)
    assert (loaded.tolist(), loaded.dtype) == ([1, 2], dtype)


def test_a_zip_that_macos_made(tmp_path):
    with zipfile.ZipFile(tmp_path / "a.zip", "w") as archive:
        archive.writestr("__MACOSX/._a.pkl", SIDECAR)
        archive.writestr("a.pkl", pickle.dumps(1))
    assert rc.load(tmp_path / "a.zip") == {"a.pkl": 1}


def test_an_archive_that_git_lfs_has_not_fetched(tmp_path):
    (tmp_path / "config.json").write_text('{"lr": 1}')
    (tmp_path / "replay.mp4").write_bytes(POINTER)
    assert rc.load(tmp_path) == {"config.json": {"lr": 1}}
    (tmp_path / "model.zip").write_bytes(POINTER)
    with pytest.raises(rc.CheckpointError, match=r"model\.zip.*git lfs pull"):
        rc.load(tmp_path)


def test_another_librarys_numbered_folders(tmp_path):
    (folder := tmp_path / "checkpoint-500").mkdir()
    (folder / "model.pkl").write_bytes(pickle.dumps(1))
    assert rc.load(tmp_path) == {"checkpoint-500": {"model.pkl": 1}}


def torch_file(data):
    torch.save(data, file := io.BytesIO(), pickle_protocol=4)
    return file.getvalue()


@pytest.mark.parametrize("write", [pickle.dumps, torch_file])
def test_every_kind_of_file_within_a_file_counts(write, tmp_path):
    def load(levels, compressed):
        content = 1
        for _ in range(levels):
            content = write({"a": content})
        for _ in range(compressed):
            content = zlib.compress(content)
        (tmp_path / "a").write_bytes(content)
        return rc.load(tmp_path / "a")

    assert str(load(16, 0)) == "{'a': " * 16 + "1" + "}" * 16
    for layers in [(17, 0), (9, 8)]:
        with pytest.raises(rc.CheckpointError, match="16 files within files"):
            load(*layers)


HOSTILE = "\x1b[2J\x9b\r\u202e"


def test_an_error_carries_no_escape_codes(tmp_path):
    (folder := tmp_path / f"{HOSTILE}\n").mkdir()
    (folder / "a.pkl").write_bytes(f"c{HOSTILE}\nname\n}}b.".encode())
    for trial in ("a", "b"):
        ray1.write(tmp_path / "run" / f"{trial}{HOSTILE}")
    for path in (folder, folder / "nothing", tmp_path / "run"):
        with pytest.raises(rc.CheckpointError, match=r"\\x1b") as caught:
            rc.load(path)
        assert "".join(traceback.format_exception(caught.value)).replace("\n", "").isprintable()
        assert path.name == "run" or "\n" not in str(caught.value)


@pytest.mark.parametrize(
    "name, shown",
    [("MAPPO", "MAPPO"), ("HAPPO", "HAPPO"), ("APPO", "APPO"), ("MyPPO", "PPO"), ("DDPG", "DDPG")],
)
def test_a_variant_is_not_taken_for_the_algorithm_that_its_name_ends_in(name, shown, tmp_path):
    assert summarise(ray1.write(tmp_path, cls=f"my.{name}TorchPolicy"))["algorithm"] == shown


def test_mappo_acts_as_ppo_once_the_caller_says_so(tmp_path):
    path, config = (
        ray1.write(tmp_path, cls="my.MAPPOTorchPolicy"),
        {"model": {"fcnet_activation": "tanh"}},
    )
    with pytest.raises(rc.CheckpointError, match=r"on: policy_class .'PPOTorchPolicy', if MAPPO"):
        rc.load_policy(path, config=config)
    policy = rc.load_policy(path, config=config | {"policy_class": "PPOTorchPolicy"})
    assert policy.act(policy.observation_space.sample()) in policy.action_space
