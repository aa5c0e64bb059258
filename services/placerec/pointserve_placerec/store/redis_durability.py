"""Decides, from INFO and CONFIG GET, whether a Redis persists each write before it acknowledges it."""

from collections.abc import Mapping
from typing import Any
from urllib.parse import parse_qsl, urlencode

CONFIG_NAMES = ("appendonly", "appendfsync", "no-appendfsync-on-rewrite")
# A Redis that first reads `appendonly yes` at startup ignores its snapshot and starts empty, so the order matters.
SETUP_INSTRUCTIONS = (
    "on the running server, run CONFIG SET appendfsync always no-appendfsync-on-rewrite no appendonly yes, "
    "wait until INFO shows aof_rewrite_in_progress:0 and aof_rewrite_scheduled:0, then run CONFIG REWRITE. "
    "Do not restart it before that: it would start empty"
)
OPT_OUT_INSTRUCTIONS = "To accept the risk of lost writes, add ?durability=relaxed to the --redis URL"


def parse_durability(url: str) -> tuple[str, bool]:
    """Return the URL without its `durability` parameter, and whether writes must be durable."""
    address, _, query = url.partition("?")
    parameters = dict(parse_qsl(query, keep_blank_values=True))
    if (durability := parameters.pop("durability", "strict")) not in ("strict", "relaxed"):
        raise ValueError("durability must be strict or relaxed")
    return f"{address}?{urlencode(parameters)}".removesuffix("?"), durability == "strict"


def find_durability_problem(info: Mapping[str, Any], config: Mapping[str, str]) -> str | None:
    """`info` or `config` is empty if the server forbids that command."""
    if info.get("aof_enabled") == 0 or config.get("appendonly") == "no":
        cause = "is not append-only"
    elif not config:
        return "this Redis forbids CONFIG GET, so appendonly and appendfsync cannot be verified; allow that command"
    elif config.get("appendfsync") != "always":
        cause = f"has appendfsync {config.get('appendfsync')}"
    elif config.get("no-appendfsync-on-rewrite") == "yes":
        cause = "has no-appendfsync-on-rewrite yes"
    else:
        return None
    return f"this Redis {cause}, so a crash would lose acknowledged writes; {SETUP_INSTRUCTIONS}"


def is_first_rewrite_pending(info: Mapping[str, Any]) -> bool:
    """After CONFIG SET appendonly yes, INFO reports aof_enabled before a loadable append-only file exists."""
    return info.get("aof_base_size") == 0 and bool(info["aof_rewrite_in_progress"] or info["aof_rewrite_scheduled"])


def count_online_replicas(info: Mapping[str, Any]) -> int:
    return sum(info[f"slave{index}"]["state"] == "online" for index in range(info.get("connected_slaves", 0)))
