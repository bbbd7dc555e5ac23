"""Files that would run code, exhaust the machine, or are damaged."""

import io
import pickle
import struct
import sys
import zlib

import cloudpickle
import numpy as np
import pytest
import torch
from click.testing import CliRunner
from hypothesis import given, settings
from hypothesis import strategies as st

import rllib_ckpt as rc
from rllib_ckpt.cli import main
from rllib_ckpt.reading.files import bounds, formats
from tests.reading import files
from tests.reading.files import FORMATS, Trap


def read(content):
    return formats.read(io.BytesIO(content), "the file")


class Call:
    """Pickles as any call, with any state."""

    def __init__(self, *reduced):
        self.reduced = reduced

    def __reduce__(self):
        return self.reduced


def in_npy(data):
    buffer = io.BytesIO()
    np.save(buffer, np.array([data], object))
    return buffer.getvalue()


TRAPS = {
    **{name: write for name, (write, _) in FORMATS.items()},
    "storage bytes": lambda d: pickle.dumps(
        Call(torch.storage._load_from_bytes, (pickle.dumps(d),))
    ),
    "joblib object array": lambda d: files.joblib_dump(np.array([d], object)),
    "npy": in_npy,
    "pickle.loads": lambda d: pickle.dumps(Call(pickle.loads, (pickle.dumps(d),))),
    "INST": lambda d: f"(V{d.marker}\nios\nmkdir\n.".encode(),
    "OBJ": lambda d: f"(cos\nmkdir\nV{d.marker}\no.".encode(),
    "tensor of a type": lambda d: pickle.dumps(
        Call(torch._tensor._rebuild_from_type_v2, (d.__reduce__()[0], int, (d.marker,), {}))
    ),
    "function by value": lambda d: cloudpickle.dumps(Call(lambda: open(d.marker, "w"), ())),  # noqa: SIM115
}


@pytest.mark.parametrize("name", TRAPS)
def test_no_code_in_a_file_runs(tmp_path, name):
    marker, path = tmp_path / "marker", tmp_path / "file.pkl"
    path.write_bytes(TRAPS[name](Trap(marker)))
    rc.load(path)
    assert rc.diff(path, path) == []
    shown = CliRunner().invoke(main, ["inspect", str(path)], catch_exceptions=False)
    assert "mkdir" in shown.output or "<lambda>" in shown.output
    # And in the place of an RLlib checkpoint's own files.
    for part in ("algorithm_state.pkl", "class_and_ctor_args.pkl", "learner_group/state.pkl"):
        (file := tmp_path / "checkpoint" / part).parent.mkdir(exist_ok=True)
        file.write_bytes(path.read_bytes())
    folder = str(tmp_path / "checkpoint")
    rc.load(folder)
    for command in (["inspect", folder], ["diff", folder, folder], ["verify", folder]):
        CliRunner().invoke(main, command, catch_exceptions=False)
    assert not marker.exists()


def test_the_trap_springs_when_trusted(tmp_path):
    (tmp_path / "file.pkl").write_bytes(FORMATS["nested pickle"][0](Trap(tmp_path / "marker")))
    rc.load(tmp_path / "file.pkl", trusted=True)
    assert (tmp_path / "marker").exists()


def test_no_module_that_a_file_names_is_imported(tmp_path, monkeypatch):
    (tmp_path / "planted.py").write_text("class Thing: pass")
    monkeypatch.syspath_prepend(tmp_path)
    assert read(b"cplanted\nThing\n)R.").name == "planted.Thing"
    assert "planted" not in sys.modules


def test_a_file_cannot_hide_the_methods_of_what_it_builds():
    hiding = Call(files.collections.OrderedDict, (), {"items": 1, "_metadata": 2})
    loaded = read(pickle.dumps(hiding))
    assert (list(loaded.items()), loaded._metadata) == ([], 2)


def doubling(leaf, kind, times):
    for _ in range(times):
        leaf = kind([leaf, leaf])
    return leaf


def within_itself(times):
    content = pickle.dumps(1)
    for _ in range(times):
        content = zlib.compress(content)
    return content


RECONSTRUCT = np.ndarray(0).__reduce__()[0]
BOMBS = {
    "deep lists": lambda: b"\x80\x02" + b"]" * 10**4 + b"a" * (10**4 - 1) + b".",
    "a deep key": lambda: b"\x80\x02})" + b"\x85" * 10**5 + b"Ns.",
    "a wide key": lambda: b"\x80\x02}N" + b"2\x86" * 80 + b"Ns.",
    "shared lists": lambda: pickle.dumps(doubling(1, list, 60)),
    "files in files": lambda: within_itself(40),
    "zlib": lambda: zlib.compress(pickle.dumps(bytes(2**25))),
    "zip": lambda: files.zipped({"data": bytes(2**25)}),
    "an array without data": lambda: pickle.dumps(Call(RECONSTRUCT, (np.ndarray, (10**12,), b"b"))),
    "an array with too little": lambda: pickle.dumps(
        Call(RECONSTRUCT, (np.ndarray, (0,), b"b"), (1, (10**12,), np.dtype("O"), False, []))
    ),
    "an expanded tensor": lambda: files.torch_save(torch.zeros(1).expand(10**6, 10**6)),
    "a list used over and over": lambda: pickle.dumps(
        [Call(set, (items,)) for items in [list(range(10**4))] * 1000]
    ),
}


@pytest.mark.parametrize("name", BOMBS)
def test_a_bomb_is_refused_with_the_limit(name, monkeypatch):
    monkeypatch.setattr(bounds, "MIN_BYTES", 2**24)  # smaller bombs are quicker to make
    with pytest.raises(rc.CheckpointError, match=r"is refused: .* over the limit of \d"):
        read(BOMBS[name]())


@pytest.mark.parametrize("instruction", [b"\x8e", b"\x96", b"\x8d", b"\x95"])
def test_a_declared_length_is_not_allocated(instruction):
    with pytest.raises(rc.CheckpointError, match="declares 1,099,511,627,776 more bytes"):
        read(b"\x80\x05" + instruction + struct.pack("<Q", 2**40) + b".")


def test_deep_but_honest_nesting_opens():
    data = 1
    for _ in range(200):
        data = [data]
    assert read(pickle.dumps(data)) == data


def test_trusted_lifts_the_size_limit(tmp_path, monkeypatch):
    monkeypatch.setattr(bounds, "MIN_BYTES", 2**20)
    (tmp_path / "zeros").write_bytes(files.joblib_dump(np.zeros(2**20), 9))
    with pytest.raises(rc.CheckpointError, match="trusted=True"):
        rc.load(tmp_path / "zeros")
    assert rc.load(tmp_path / "zeros", trusted=True).shape == (2**20,)


DATA = {**files.plain(), **files.arrays(), **files.tensors(), "agent": files.Agent()}
WHOLE = {name: write(DATA) for name, (write, _) in FORMATS.items()}


@settings(max_examples=400)
@given(st.sampled_from(list(WHOLE)), st.randoms(use_true_random=False))
def test_a_damaged_file_opens_or_raises_our_error(tmp_path_factory, name, random):
    content = bytearray(WHOLE[name])
    for _ in range(random.randint(1, 3)):
        at = random.randrange(len(content))
        content[at : at + random.choice([0, 1, 1, 1, 9])] = random.randbytes(1)
    path = tmp_path_factory.getbasetemp() / "damaged.pkl"
    path.write_bytes(content)
    # Any other exception would escape: the command line catches only CheckpointError.
    for command in (["inspect", str(path)], ["diff", str(path), str(path)]):
        assert CliRunner().invoke(main, command, catch_exceptions=False).exit_code in (0, 1)


@pytest.mark.parametrize("name", WHOLE)
def test_a_truncated_file_never_opens(name):
    for share in (0, 0.01, 0.3, 0.6, 0.95):
        with pytest.raises(rc.CheckpointError, match="the file is damaged"):
            read(WHOLE[name][: int(len(WHOLE[name]) * share)])
