"""Seeded property tests: random dtypes, fields, sizes and non-finite values, through each reader and writer."""

import io
import json

import lzf
import numpy as np
import pytest

from pointserve.cloud import Cloud
from pointserve.formats import read_cloud
from pointserve.formats.columns import load_input_columns
from pointserve.formats.structured_arrays import pack_records
from pointserve.formats.writers import pcd, ply
from tests.formats.results import encode_output, make_result
from tests.formats.samples import encode_npy

DTYPE_CODES = ["i1", "u1", "i2", "u2", "i4", "u4", "f4", "f8"]
POINT_COUNTS = [1, 2, 7, 64, 1000, 9000]  # the last spans several of the blocks that readers and writers work in


def generate_column(rng, code, count, max_value=1000):
    if code[0] != "f":
        return rng.integers(np.iinfo(code).min, np.iinfo(code).max, count, code, endpoint=True)
    values = rng.uniform(-max_value, max_value, count).astype(code)
    values[1:][rng.random(count - 1) < 0.02] = rng.choice([np.nan, np.inf, -np.inf])
    return values


def generate_columns(rng):
    count, axes = rng.choice(POINT_COUNTS), rng.choice(["f4", "f8", "i2"])
    codes = dict.fromkeys("xyz", axes) | {f"field{i}": rng.choice(DTYPE_CODES) for i in range(rng.integers(9))}
    return {str(name): generate_column(rng, codes[name], count) for name in rng.permutation(list(codes))}


def format_rows(columns, separator=" ", end="\n"):
    rows = zip(*(values.tolist() for values in columns.values()), strict=True)
    return "".join(separator.join(map(repr, row)) + end for row in rows).encode()


def iter_encodings(columns):
    ply_header, _, _ = ply.encode_ply(columns).partition(b"end_header\n")
    pcd_header, _, _ = pcd.encode_pcd(columns).partition(b"FIELDS")
    dtypes, count, rows = [values.dtype for values in columns.values()], len(columns["x"]), pack_records(columns)
    pcd_header += (
        f"FIELDS {' '.join(columns)}\nSIZE {' '.join(str(dtype.itemsize) for dtype in dtypes)}\n"
        f"TYPE {' '.join(dtype.kind.upper() for dtype in dtypes)}\nPOINTS {count}\nDATA "
    ).encode()
    compressed = lzf.compress(b"".join(values.tobytes() for values in columns.values()), 2 * rows.nbytes + 64)
    big_endian = rows.astype(rows.dtype.newbyteorder(">"))
    yield ply.encode_ply(columns)
    yield ply_header.replace(b"little", b"big") + b"end_header\n" + big_endian.tobytes()
    yield ply_header.replace(b"binary_little_endian", b"ascii") + b"end_header\n" + format_rows(columns)
    yield pcd_header + b"binary\n" + rows.tobytes()
    yield pcd_header + b"binary_compressed\n" + np.uint32([len(compressed), rows.nbytes]).tobytes() + compressed
    yield pcd_header + b"ascii\n" + format_rows(columns, end="\r\n")
    yield encode_npy(big_endian)
    yield ",".join(columns).encode() + b"\n" + format_rows(columns, ",")


@pytest.mark.parametrize("seed", range(24))
def test_random_columns_round_trip_exactly(seed):
    columns = generate_columns(np.random.default_rng(seed))
    for content in iter_encodings(columns):
        cloud = read_cloud(content)
        actual = dict(zip("xyz", cloud.xyz.T, strict=True)) | cloud.fields
        assert actual.keys() == columns.keys()
        for name, values in columns.items():
            assert np.array_equal(actual[name], values, equal_nan=True), (name, content[:40])


@pytest.mark.parametrize("seed", range(24))
def test_random_result_round_trips_in_every_output(seed):
    rng = np.random.default_rng(seed)
    count, code, origin = rng.choice(POINT_COUNTS), rng.choice(["f4", "f8"]), rng.choice([0, 5e6])
    xyz = np.column_stack([generate_column(rng, code, count, 50) for _ in "xyz"]) + origin.astype(code)
    fields = {
        f"field{i}": generate_column(rng, rng.choice([*DTYPE_CODES, "i8", "u8"]), count) for i in range(rng.integers(5))
    }
    intensity = generate_column(rng, "f4", count) if rng.integers(2) else None
    cloud, finite = Cloud(np.asfortranarray(xyz) if seed % 2 else xyz, intensity, fields), np.isfinite(xyz).all(axis=1)
    result = make_result(cloud, instances=int(rng.choice([0, 5])))
    result.arrays |= {"confidence": rng.random(count, np.float32)} if rng.integers(2) else {}

    for output_format in ("ply", "pcd", "las", "laz"):
        decoded = read_cloud(encode_output(output_format, cloud, result))
        assert np.array_equal(np.isfinite(decoded.xyz).all(axis=1), finite)
        assert np.abs(decoded.xyz[finite] - xyz[finite]).max() <= {"ply": 0, "pcd": 1e-5}.get(output_format, 1e-7)
        expected = {"label" if name == "labels" else name: values for name, values in result.arrays.items()}
        for name, values in (expected | fields).items():
            actual = (decoded.fields if values.itemsize < 8 or output_format != "ply" else load_input_columns(decoded))[
                name
            ]
            assert np.array_equal(actual, values, equal_nan=True), (output_format, name)
        if intensity is not None:
            assert np.array_equal(
                decoded.fields.get("original_intensity", decoded.intensity), intensity, equal_nan=True
            )

    response = json.loads(encode_output("json", cloud, result))
    array = np.load(io.BytesIO(encode_output("npy", cloud, result)))
    for name, values in result.arrays.items():
        assert np.array_equal(np.array(response[name], values.dtype), values)
        assert np.array_equal(array[name] if array.dtype.names else array, values)
    low, high = np.frombuffer(encode_output("label", cloud, result), "<u2").reshape(-1, 2).T.astype(int) - 1
    assert np.array_equal(low, result.labels) and (high == result.arrays.get("instance_ids", -1)).all()


@pytest.mark.parametrize("separator", [" ", ",", "\t", ";"])
def test_numbers_of_every_length_match_python_float(separator):
    """The tokenizer has one path per number length, and reads in windows that a number may straddle."""
    rng = np.random.default_rng(0)

    def generate_digits(max_length):
        return "".join(map(str, rng.integers(10, size=rng.integers(max_length + 1))))

    def generate_number():
        integer_part = generate_digits(rng.choice([3, 17])) or "0"
        return (
            rng.choice(["", "-", "-", "+"])
            + integer_part
            + rng.choice(["", "." + generate_digits(18 - len(integer_part))])
        )

    words = [[generate_number() for _ in range(9)] for _ in range(600)]
    ends = rng.choice(["\n", "\n", "\r\n", "\n\n", "\n# 1 2 3\n"], len(words))
    rows = (separator.join(row) + end for row, end in zip(words, ends, strict=True))
    cloud = read_cloud("".join([separator.join("xyzabcdef"), "\n", *rows]).encode(), "a.txt")
    assert np.array_equal(np.column_stack([cloud.xyz, *cloud.fields.values()]), np.array(words).astype(float))
