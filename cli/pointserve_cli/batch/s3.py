"""`s3://` URLs, with the part of `Path`'s interface that batches use. obstore is imported on first use."""

import os
import re
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from datetime import timedelta
from functools import cache
from pathlib import PurePosixPath
from typing import Any, BinaryIO, NamedTuple

from pointserve.errors import Forbidden, InvalidInput, NotFound, Unauthenticated, Unavailable, quote_truncated

SCHEME = "s3://"
MIN_PART_BYTES, MAX_PART_COUNT = 8 << 20, 9000  # S3 allows 10,000 parts
MAX_UPLOAD_CONCURRENCY = 4
_CHECKSUM_KEY = "pointserve-checksum"
# With none of these, requests are unsigned. obstore would otherwise wait for an instance metadata service.
_CREDENTIAL_VARIABLES = (
    "AWS_ACCESS_KEY_ID",
    "AWS_WEB_IDENTITY_TOKEN_FILE",
    "AWS_CONTAINER_CREDENTIALS_RELATIVE_URI",
    "AWS_CONTAINER_CREDENTIALS_FULL_URI",
    "AWS_METADATA_ENDPOINT",
)


class ObjectStatus(NamedTuple):
    size: int
    etag: str | None


@cache
def _open_store(bucket: str, variables: tuple[tuple[str, str], ...]) -> Any:
    """obstore reads the environment itself, so `variables`, its `AWS_*` items, are part of the cache key."""
    from obstore.store import S3Store

    environment = dict(variables)
    endpoints = [value for name, value in variables if name.startswith("AWS_ENDPOINT")]
    is_unsigned = not any(map(environment.get, _CREDENTIAL_VARIABLES))
    return S3Store(
        bucket,
        config={"skip_signature": True} if is_unsigned else {},
        client_options={"allow_http": any(url.startswith("http://") for url in endpoints), "timeout": "300s"},
        retry_config={"max_retries": 6, "retry_timeout": timedelta(minutes=10)},
    )


@dataclass(frozen=True, order=True)
class S3Path:
    """An object or a prefix."""

    bucket: str
    key: str  # with no trailing slash; empty for the whole bucket
    listed_status: ObjectStatus | None = field(default=None, compare=False)  # set if it came from a listing

    @classmethod
    def from_url(cls, url: str) -> "S3Path":
        bucket, _, key = url[len(SCHEME) :].partition("/")
        if not re.fullmatch(r"[\w.-]+", bucket, re.ASCII):
            raise InvalidInput(f"{quote_truncated(url)} has no valid bucket name; expected s3://BUCKET/KEY")
        return cls(bucket, key.strip("/"))

    def __str__(self) -> str:
        return f"{SCHEME}{self.bucket}/{self.key}"

    def __truediv__(self, name: str | os.PathLike[str]) -> "S3Path":
        return S3Path(self.bucket, f"{self.key}/{PurePosixPath(name)}".lstrip("/"))

    @property
    def name(self) -> str:
        return PurePosixPath(self.key).name

    @property
    def stem(self) -> str:
        return PurePosixPath(self.key).stem

    @property
    def suffix(self) -> str:
        return PurePosixPath(self.key).suffix

    @property
    def parent(self) -> "S3Path":
        return S3Path(self.bucket, self.key.rpartition("/")[0])

    def with_suffix(self, suffix: str) -> "S3Path":
        return self.parent / (self.stem + suffix)

    def exists(self) -> bool:
        return self.is_file() or self.is_dir()

    def is_file(self) -> bool:
        try:
            return bool(self.key and (self.listed_status or self.get_status()))
        except NotFound:
            return False

    def is_dir(self) -> bool:
        return not self.is_file() and (not self.key or next(self.iter_objects(), None) is not None)

    def get_status(self) -> ObjectStatus:
        with self._access_store() as store:
            metadata = store.head(self.key)
        return ObjectStatus(metadata["size"], metadata["e_tag"])

    def iter_objects(self) -> Iterator["S3Path"]:
        """Yield every object under this prefix."""
        with self._access_store() as store:
            for page in store.list(self.key or None):
                for item in page:
                    if item["path"] != self.key:  # a console's marker for an empty directory
                        yield S3Path(self.bucket, item["path"], ObjectStatus(item["size"], item["e_tag"]))

    def read_range(self, start: int, stop: int, etag: str | None) -> bytes:
        with self._access_store() as store:
            options = {"range": (start, stop)} | ({"if_match": etag} if etag else {})
            return bytes(store.get(self.key, options=options).bytes())

    def read_checksum(self) -> str | None:
        """Return the `checksum` that the object was uploaded with, or None."""
        try:
            with self._access_store() as store:
                checksum: str | None = store.get(self.key, options={"head": True}).attributes.get(_CHECKSUM_KEY)
        except NotFound:
            return None
        return checksum

    def upload_file(self, file: BinaryIO, checksum: str | None) -> None:
        """Replace the object by all of `file`, atomically."""
        part_bytes = max(MIN_PART_BYTES, file.seek(0, os.SEEK_END) // MAX_PART_COUNT)
        file.seek(0)
        attributes = {_CHECKSUM_KEY: checksum} if checksum else {}
        with self._access_store() as store:
            store.put(
                self.key, file, attributes=attributes, chunk_size=part_bytes, max_concurrency=MAX_UPLOAD_CONCURRENCY
            )

    def unlink(self) -> None:
        with self._access_store() as store:
            store.delete(self.key)

    @contextmanager
    def _access_store(self) -> Iterator[Any]:
        from obstore import exceptions

        variables = tuple(sorted(item for item in os.environ.items() if item[0].startswith("AWS_")))
        try:
            yield _open_store(self.bucket, variables)
        except (FileNotFoundError, exceptions.NotFoundError):
            raise NotFound(f"there is no bucket or object at {self}") from None
        except exceptions.PreconditionError:
            raise Unavailable(f"{self} changed while it was being read; run the command again") from None
        except (exceptions.BaseError, ValueError) as error:
            reason = str(error).partition("\n\nDebug source")[0].replace("\n", " ")[:600]
            if isinstance(error, exceptions.PermissionDeniedError) or "403 Forbidden" in reason:
                raise Forbidden(
                    f"access to {self} was denied; check AWS_ACCESS_KEY_ID, AWS_SECRET_ACCESS_KEY and AWS_REGION"
                ) from None
            if isinstance(error, exceptions.UnauthenticatedError):
                raise Unauthenticated(f"the credentials for {self} were rejected: {reason}") from None
            if "NoSuchBucket" in reason:
                raise NotFound(f"there is no bucket at {self}") from None
            raise Unavailable(f"cannot access {self}; check AWS_ENDPOINT_URL and AWS_REGION: {reason}") from None
