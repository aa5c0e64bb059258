"""Generates the files that Triton needs to load a model directory, from the card."""

import json
from pathlib import Path

from pointserve.models.card import Card

ENTRY_POINT = "from pointserve_gateway.backends.triton_model import TritonPythonModel  # noqa: F401\n"
DEFAULT_INSTANCE_COUNT = 2  # per GPU: while one runs the network, the other preprocesses the next cloud
DYNAMIC_BATCHING = "\ndynamic_batching { }"  # no queue delay: a batch is what queued during the previous call


def render_triton_config(card: Card, instance_count: int = DEFAULT_INSTANCE_COUNT) -> str:
    """Return the text of config.pbtxt.

    It has no model name, so the directory can be renamed. KIND_AUTO selects every GPU, or the CPU if there is none.
    """
    instance_count = 1 if card.caches or card.base else instance_count  # instances do not share a cache
    is_batched = card.batch > 1
    ragged = " allow_ragged_batch: true" if is_batched else ""
    return f"""\
# Generated from card.json.
backend: "python"
max_batch_size: {card.batch if is_batched else 0}{DYNAMIC_BATCHING if is_batched else ""}
input [
  {{ name: "header" data_type: TYPE_UINT8 dims: [-1]{ragged} }},
  {{ name: "body" data_type: TYPE_UINT8 dims: [-1]{ragged} }}
]
output [
  {{ name: "header" data_type: TYPE_UINT8 dims: [-1] }},
  {{ name: "body" data_type: TYPE_UINT8 dims: [-1] }}
]
instance_group [{{ count: {instance_count} kind: KIND_AUTO }}]
parameters {{ key: "task" value {{ string_value: {json.dumps(card.task)} }} }}
parameters {{ key: "weights_sha256" value {{ string_value: {json.dumps(card.weights_sha256)} }} }}
# A header of one zero byte asks the model to run its generated example.
model_warmup [{{
  name: "example"
  batch_size: 1
  inputs {{ key: "header" value {{ data_type: TYPE_UINT8 dims: [1] zero_data: true }} }}
  inputs {{ key: "body" value {{ data_type: TYPE_UINT8 dims: [1] zero_data: true }} }}
}}]
"""


def write_triton_files(model_directory: Path, card: Card, instance_count: int = DEFAULT_INSTANCE_COUNT) -> None:
    (model_directory / "config.pbtxt").write_text(render_triton_config(card, instance_count))
    (model_directory / "1/model.py").write_text(ENTRY_POINT)
