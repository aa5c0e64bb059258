"""The model's methods, which `pipeline.py` implements and `maps/operations.py` calls, in process or through Triton.

`compressor` is a map's serialized compressor, and `codes` is one submap as that compressor encoded it. If either is
corrupt, the method raises `InvalidInput`. `digest` is the descriptor digest that the caller expects. During an upgrade
a replica may have other weights under the same model name, and the method then raises `Unavailable`.
"""

from dataclasses import dataclass
from typing import Any

from pointserve.cloud import Array, Cloud
from pointserve.task import INFER, Method
from pointserve_placerec.schemas import LocateOptions


@dataclass(frozen=True)
class NoArguments:
    pass


@dataclass(frozen=True)
class SerializedCompressor:
    content: bytes


@dataclass(frozen=True)
class EncodeArguments:
    cloud: Cloud  # in its sensor's frame
    options: LocateOptions
    compressor: bytes
    digest: str


@dataclass(frozen=True)
class EncodedSubmap:
    codes: bytes
    descriptor: bytes
    settings: dict[str, Any]
    warnings: list[str]
    timings_ms: dict[str, float]


@dataclass(frozen=True)
class DescribeArguments:
    codes: bytes
    compressor: bytes
    digest: str


@dataclass(frozen=True)
class SubmapDescriptor:
    content: bytes


@dataclass(frozen=True)
class DecodeArguments:
    codes: bytes
    compressor: bytes


@dataclass(frozen=True)
class DecodedSubmap:
    xyz: Array  # (N, 3) float32, in the submap's own frame


@dataclass(frozen=True)
class CoarseSubmap:
    patches: Array  # (code count, points per code, 3) float32 with z up, within the radius that is matched
    rotation: Array  # 3×3, from the submap's own axes to those of `patches`


@dataclass(frozen=True)
class QueryArguments:
    cloud: Cloud  # a scan or a camera clip
    options: LocateOptions
    digest: str


@dataclass(frozen=True)
class QueryFeatures:
    arrays: dict[str, Array]  # the descriptor vectors, BEV keypoints and ICP samples
    settings: dict[str, Any]
    warnings: list[str]
    timings_ms: dict[str, float]


@dataclass(frozen=True)
class VerifyArguments:
    query_arrays: dict[str, Array]  # `QueryFeatures.arrays`
    options: LocateOptions
    compressor: bytes
    codes: list[bytes]  # of K candidates
    submap_poses: Array  # (K, 4, 4)
    initial_poses: Array  # (K, 2, 3): each `Candidate.initial_poses`


@dataclass(frozen=True)
class Verification:
    located: bool
    reason: str | None
    matches: list[dict[str, Any]]  # as `schemas.Match`, except that `submap` is the candidate's index
    timings_ms: dict[str, float]


GET_COMPRESSOR = Method("get_compressor", NoArguments, SerializedCompressor)  # the model's own, for a new map
ENCODE_SUBMAP = Method("encode_submap", EncodeArguments, EncodedSubmap)
DESCRIBE_SUBMAP = Method("describe_submap", DescribeArguments, SubmapDescriptor)
DECODE_SUBMAP = Method("decode_submap", DecodeArguments, DecodedSubmap)
DECODE_COARSE_SUBMAP = Method("decode_coarse_submap", DecodeArguments, CoarseSubmap)
DESCRIBE_QUERY = Method("describe_query", QueryArguments, QueryFeatures)
VERIFY_CANDIDATES = Method("verify_candidates", VerifyArguments, Verification)

METHODS: tuple[Method[Any, Any], ...] = (
    INFER,
    GET_COMPRESSOR,
    ENCODE_SUBMAP,
    DESCRIBE_SUBMAP,
    DECODE_SUBMAP,
    DECODE_COARSE_SUBMAP,
    DESCRIBE_QUERY,
    VERIFY_CANDIDATES,
)
