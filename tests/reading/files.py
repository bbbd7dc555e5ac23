"""Files for the tests of reading: honest ones of every format, and hostile ones."""

import base64
import collections
import io
import json
import os
import pickle
import zipfile
from unittest import mock

import joblib
import numpy as np
import torch


class Agent:
    """A class that only a trusted load may rebuild."""

    def __init__(self):
        self.net = torch.nn.Linear(3, 2)
        self.device = torch.device("cuda:0")
        self.steps = 7


class Trap:
    """Creates the folder `marker` when it is unpickled."""

    def __init__(self, marker):
        self.marker = str(marker)

    def __reduce__(self):
        return os.mkdir, (self.marker,)


def arrays():
    rng = np.random.default_rng(0)
    return {
        "float32": rng.normal(size=(3, 4)).astype("float32"),
        "fortran": np.asfortranarray(rng.normal(size=(3, 4))),
        "transposed": rng.normal(size=(2, 3, 4)).transpose(1, 2, 0),
        "empty": np.zeros((0, 3), "int16"),
        "zero_d": np.array(2.5, "float16"),
        "text": np.array(["a", "bcd"]),
        "dates": np.array(["2020-01-01"], "datetime64[D]"),
        "structured": np.array([(1, [2.0, 3.0])], [("a", "i4"), ("b", "f8", (2,))]),
        "objects": np.array([None, {"a": 1}, "b"], object),
        "scalars": [np.float32(0.1), np.int64(3), np.bool_(True), np.str_("x")],
        "dtype": np.dtype("uint8"),
    }


def plain():
    return {
        "numbers": [None, True, 2**80, -0.0, 1j, b"\x80\x04 no pickle", bytearray(b"ab"), "é"],
        ("tuple", 1): ({1, 2}, frozenset("a")),
        "ordered": collections.OrderedDict(b=1, a=2),
        "default": collections.defaultdict(list, a=[1]),
        "deque": collections.deque([1, 2], maxlen=5),
    }


def tensors():
    base = torch.arange(12.0).reshape(3, 4)
    return {
        "base": base,
        "view": base[1:, ::2],
        "parameter": torch.nn.Parameter(torch.ones(2)),
        "bfloat16": torch.tensor([0.1], dtype=torch.bfloat16),
        "bool": torch.tensor([True, False]),
        "zero_d": torch.tensor(3),
        "empty": torch.zeros(0, 2),
        "dtype": torch.float64,
    }


def torch_save(data, location="cpu", **options):
    """The bytes of `torch.save`, as if the tensors had been on `location`."""
    buffer = io.BytesIO()
    with mock.patch("torch.serialization.location_tag", return_value=location):
        torch.save(data, buffer, **options)
    return buffer.getvalue()


def pickled(data, location="cpu", protocol=4):
    with mock.patch("torch.serialization.location_tag", return_value=location):
        return pickle.dumps(data, protocol)


def joblib_dump(data, compress=0):
    buffer = io.BytesIO()
    joblib.dump(data, buffer, compress=compress)
    return buffer.getvalue()


def zipped(members):
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w", zipfile.ZIP_DEFLATED) as archive:
        for name, data in members.items():
            archive.writestr(name, data)
    return buffer.getvalue()


def sb3_zip(data):
    entry = {":type:": "dict", ":serialized:": base64.b64encode(pickle.dumps(data)).decode()}
    return zipped({"data": json.dumps({"entry": entry}), "policy.pth": torch_save({})})


# By format, how to write data, and how to find it again in what `load` returns.
FORMATS = {
    **{f"pickle {n}": (lambda d, n=n: pickled(d, protocol=n), lambda d: d) for n in range(6)},
    "torch zip": (torch_save, lambda d: d),
    "torch legacy": (lambda d: torch_save(d, _use_new_zipfile_serialization=False), lambda d: d),
    "joblib": (joblib_dump, lambda d: d),
    **{
        f"joblib {kind}": (lambda d, kind=kind: joblib_dump(d, (kind, 1)), lambda d: d)
        for kind in ("zlib", "gzip", "bz2", "xz", "lzma", "lz4")
    },
    "nested pickle": (lambda d: pickled({"worker": (pickled(d),)}), lambda d: d["worker"][0]),
    "nested torch": (lambda d: pickled([torch_save(d)]), lambda d: d[0]),
    "stable-baselines3": (sb3_zip, lambda d: d["data"]["entry"]),
}
