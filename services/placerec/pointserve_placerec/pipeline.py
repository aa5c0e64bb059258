"""VOLoc's implementation of the methods in `methods.py`."""

from collections.abc import Callable
from functools import lru_cache

import numpy as np

from pointserve.cloud import Array, Cloud
from pointserve.engines import EngineConfig
from pointserve.engines.onnx.dense import create_dense_engine
from pointserve.errors import InvalidInput, Unavailable
from pointserve.geometry.transforms import TO_Z_UP, make_rigid_transform, transform_points
from pointserve.models.folder import Model
from pointserve.result import Result
from pointserve.task import LoadedModel, Method, MethodHandler, RequestContext
from pointserve_placerec import methods
from pointserve_placerec.aggregator.inputs import build_aggregator_input, select_non_ground_codes
from pointserve_placerec.compressor.codec import Codec
from pointserve_placerec.compressor.codes import Codes, pack_codes, unpack_codes
from pointserve_placerec.compressor.serialization import serialize_compressor
from pointserve_placerec.maps.in_memory import InMemoryMap
from pointserve_placerec.preprocessing.ground import MATCH_RADIUS_M, GroundAlignedCloud, align_to_ground
from pointserve_placerec.preprocessing.normalization import normalize_cloud
from pointserve_placerec.preprocessing.query import extract_query_features, prepare_query
from pointserve_placerec.registration.verification import verify_candidates
from pointserve_placerec.schemas import LocateOptions
from pointserve_placerec.search.descriptor import compute_descriptor, estimate_wall_yaws
from pointserve_placerec.synthetic import generate_cloud
from pointserve_placerec.task import get_descriptor_digest

CODEC_CACHE_SIZE = 8  # compressors of maps that other models built


def load_model(model: Model, config: EngineConfig) -> LoadedModel:
    def bind_handler[A, R](
        method: Method[A, R], handler: Callable[[A, RequestContext], R]
    ) -> tuple[str, MethodHandler]:
        def run_handler(arguments: A, context: RequestContext) -> R:
            with config.pool.reserve_thread():
                return handler(arguments, context)

        return method.bind_handler(run_handler)

    voloc = VolocPipeline(model, config)
    handlers = [
        bind_handler(methods.GET_COMPRESSOR, voloc.get_compressor),
        bind_handler(methods.ENCODE_SUBMAP, voloc.encode_submap),
        bind_handler(methods.DESCRIBE_SUBMAP, voloc.describe_submap),
        bind_handler(methods.DECODE_SUBMAP, voloc.decode_submap),
        bind_handler(methods.DECODE_COARSE_SUBMAP, voloc.decode_coarse_submap),
        bind_handler(methods.DESCRIBE_QUERY, voloc.describe_query),
        bind_handler(methods.VERIFY_CANDIDATES, voloc.verify_candidates),
    ]
    loaded_model: LoadedModel = LoadedModel(
        _reject_infer,
        voloc.codec.encoder.name,
        lambda size_fraction: _warm_up(model, loaded_model, size_fraction),
        dict(handlers),
    )
    return loaded_model


def _reject_infer(_cloud: Cloud, _options: LocateOptions, _context: RequestContext) -> Result:
    raise InvalidInput("locate needs a map; send the query to /v1/maps/NAME/locate")


def _warm_up(model: Model, loaded_model: LoadedModel, size_fraction: float) -> None:
    """Build a map of one submap. At full size, also decode it and query it with a scan and with a clip."""
    map, cloud = InMemoryMap(model, loaded_model), generate_cloud(size_fraction / 4)
    map.add_submap("small", np.eye(4), cloud)
    if size_fraction >= 1:
        from pointserve_placerec.visual_odometry.synthetic import generate_clip

        # Faults in the memory pages that a submap of real size needs.
        InMemoryMap(model, loaded_model).add_submap("large", np.eye(4), generate_cloud(0.6))
        map.decode_submap("small")
        map.locate(cloud)
        clip = generate_clip(6)
        options = LocateOptions(intrinsics=clip.intrinsics, camera_height=clip.camera_height)
        map.locate(Cloud.from_images(clip.images), options)


class VolocPipeline:
    def __init__(self, model: Model, config: EngineConfig) -> None:
        model.load_weights()  # verifies them against the card's hash, which keys the descriptors
        self.name, self.digest, self.pool = model.name, get_descriptor_digest(model.card), config.pool
        self.compressor = serialize_compressor(model)
        self.codec = Codec(self.compressor, config, model)
        self._load_codec = lru_cache(CODEC_CACHE_SIZE)(lambda compressor: Codec(compressor, config))
        has_aggregator = model.card.network["aggregator"]
        self.aggregator = create_dense_engine(model.get_onnx_path("aggregator"), config) if has_aggregator else None

    def get_compressor(self, _: methods.NoArguments, _context: RequestContext) -> methods.SerializedCompressor:
        return methods.SerializedCompressor(self.compressor)

    def encode_submap(self, arguments: methods.EncodeArguments, context: RequestContext) -> methods.EncodedSubmap:
        self._check_digest(arguments.digest)
        codec = self._get_codec(arguments.compressor)
        with context.time_stage("compress"):
            xyz, settings, warnings, _ = normalize_cloud(arguments.cloud, arguments.options)
            packed_codes = pack_codes(codec.encode(xyz, settings["up"]), codec.config)
        # From the packed codes rather than the points, so that reindexing reproduces it.
        descriptor = self._compute_submap_descriptor(codec, packed_codes, context)
        return methods.EncodedSubmap(packed_codes, descriptor, settings, warnings, context.timings_ms)

    def describe_submap(
        self, arguments: methods.DescribeArguments, context: RequestContext
    ) -> methods.SubmapDescriptor:
        self._check_digest(arguments.digest)
        codec = self._get_codec(arguments.compressor)
        return methods.SubmapDescriptor(self._compute_submap_descriptor(codec, arguments.codes, context))

    def decode_submap(self, arguments: methods.DecodeArguments, context: RequestContext) -> methods.DecodedSubmap:
        codec = self._get_codec(arguments.compressor)
        with context.time_stage("decompress"):
            codes = unpack_codes(arguments.codes, codec.config)
            xyz = transform_points(codec.decode(codes), TO_Z_UP[codes.up].T)
            return methods.DecodedSubmap(np.ascontiguousarray(xyz))

    def decode_coarse_submap(self, arguments: methods.DecodeArguments, _: RequestContext) -> methods.CoarseSubmap:
        return _decode_coarse_submap(self._get_codec(arguments.compressor), arguments.codes)

    def describe_query(self, arguments: methods.QueryArguments, context: RequestContext) -> methods.QueryFeatures:
        self._check_digest(arguments.digest)
        options = arguments.options
        if options.descriptor != "spectrum" and not self.aggregator:
            raise InvalidInput(f"{self.name} has no aggregator, so it supports only descriptor=spectrum")
        xyz, centre, settings, warnings, rotation = prepare_query(arguments.cloud, options, context, self.pool)
        with context.time_stage("describe"):
            is_sparse = settings["source"] == "visual"
            aligned = align_to_ground(xyz, centre, is_sparse)
            non_ground = aligned.get_non_ground_points()
            wall_yaws = estimate_wall_yaws(non_ground)[:3]
            codes = None if options.descriptor == "spectrum" else self._encode_within_radius(xyz, aligned)
            arrays = extract_query_features(aligned, non_ground, wall_yaws, is_sparse)
            descriptors = [
                compute_descriptor(non_ground, yaw, self._run_aggregator(codes, aligned, yaw)) for yaw in wall_yaws
            ]
            arrays["vectors"] = np.concatenate([descriptor["vector"] for descriptor in descriptors])
            arrays["frame"] = (aligned.frame @ make_rigid_transform(rotation)).ravel()
        settings["descriptor"] = options.descriptor
        return methods.QueryFeatures(arrays, settings, warnings, context.timings_ms)

    def verify_candidates(self, arguments: methods.VerifyArguments, context: RequestContext) -> methods.Verification:
        def decode_candidate(index: int) -> methods.CoarseSubmap:
            return _decode_coarse_submap(codec, arguments.codes[index])

        codec = self._get_codec(arguments.compressor)
        arrays = arguments.query_arrays | {"poses": arguments.submap_poses, "initial_poses": arguments.initial_poses}
        details = verify_candidates(arrays, decode_candidate, arguments.options, context, self.pool)
        return methods.Verification(details["located"], details["reason"], details["matches"], context.timings_ms)

    def _check_digest(self, expected_digest: str) -> None:
        if expected_digest != self.digest:
            raise Unavailable("the model is being replaced; retry in a moment")

    def _get_codec(self, compressor: bytes) -> Codec:
        return self.codec if compressor == self.compressor else self._load_codec(compressor)

    def _compute_submap_descriptor(self, codec: Codec, packed_codes: bytes, context: RequestContext) -> bytes:
        with context.time_stage("describe"):
            codes = _crop_to_radius(unpack_codes(packed_codes, codec.config))
            aligned = align_to_ground(codec.decode_coarse(codes).reshape(-1, 3))
            non_ground = aligned.get_non_ground_points()
            yaw = estimate_wall_yaws(non_ground)[0]
            if self.aggregator and codec is not self.codec and len(non_ground):
                codes = self.codec.encode(codec.decode(codes)[::4])  # the aggregator needs its own encoder's features
            learnt_vector = self._run_aggregator(codes if len(non_ground) else None, aligned, yaw)
            return compute_descriptor(non_ground, yaw, learnt_vector).tobytes()

    def _encode_within_radius(self, xyz: Array, aligned: GroundAlignedCloud) -> Codes:
        if not np.isfinite(aligned.heights).any():
            raise InvalidInput(f"the cloud has no points within {MATCH_RADIUS_M:.0f} m of its sensor")
        return self.codec.encode(xyz[np.isfinite(aligned.heights)])

    def _run_aggregator(self, codes: Codes | None, aligned: GroundAlignedCloud, yaw: float) -> Array | None:
        if codes is None or self.aggregator is None:
            return None
        rows = build_aggregator_input(select_non_ground_codes(codes, aligned), yaw)
        return self.aggregator({"rows": rows[None]})["descriptor"].ravel()


def _decode_coarse_submap(codec: Codec, packed_codes: bytes) -> methods.CoarseSubmap:
    codes = _crop_to_radius(unpack_codes(packed_codes, codec.config))
    return methods.CoarseSubmap(codec.decode_coarse(codes), TO_Z_UP[codes.up])


def _crop_to_radius(codes: Codes) -> Codes:
    mask = np.hypot(codes.xyz[:, 0], codes.xyz[:, 1]) < MATCH_RADIUS_M
    return Codes(codes.xyz.compress(mask, axis=0), codes.features.compress(mask, axis=0), codes.up)
