"""Map storage: Redis, SQLite or memory. Codes, descriptors and the compressor are opaque bytes here."""

from pathlib import Path

from pointserve_placerec.store.base import Store


def open_store(redis_url: str | None, data_directory: Path) -> Store:
    """Return a store that connects, or creates its file, on first use."""
    if redis_url:
        from pointserve_placerec.store.redis import RedisStore

        return RedisStore(redis_url)
    from pointserve_placerec.store.sqlite import SqliteStore

    return SqliteStore(data_directory.expanduser() / "maps.sqlite")
