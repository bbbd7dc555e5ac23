from rllib_ckpt import schema
from rllib_ckpt.reading.releases.view import pooled
from rllib_ckpt.rllib.ray_types import Algorithm
from rllib_ckpt.serving.opening import (
    _normalizers_by_env,
    viewed,  # noqa: F401 (forwards)
)


def normalizers_of(algorithm: Algorithm) -> list[schema.Normalizer]:  # until its caller is gone
    return pooled(_normalizers_by_env(algorithm))
