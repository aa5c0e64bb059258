"""API key authentication, and the browser origin check of a server without keys."""

import hashlib
import hmac
from urllib.parse import urlsplit

from pointserve.errors import Forbidden, Unauthenticated, quote_truncated
from pointserve_gateway.settings import Settings, is_loopback


def _hash_key(key: str) -> bytes:
    """Digests have a fixed length, so a constant-time comparison leaks neither a key's content nor its length."""
    return hashlib.sha256(key.encode("utf-8", "replace")).digest()


def _is_loopback_url(url: str) -> bool:
    try:
        return is_loopback(urlsplit(url).hostname or "")
    except ValueError:
        return False


class Authenticator:
    def __init__(self, settings: Settings) -> None:
        self._keys = [(_hash_key(key), key in settings.api_keys) for key in (*settings.api_keys, *settings.read_keys)]
        self.has_keys = bool(self._keys)
        self._on_loopback = is_loopback(settings.host)

    def authenticate_caller(self, authorization: str, address: str, writes: bool = False) -> str:
        """Return a caller id that is safe to log: the key's position in the settings, or without keys `address`."""
        if not self.has_keys:
            return address
        scheme, _, key = authorization.strip().partition(" ")
        key_hash = _hash_key(key.strip())
        matches = [
            (i, may_write)
            for i, (known_hash, may_write) in enumerate(self._keys)
            if hmac.compare_digest(known_hash, key_hash)
        ]
        if scheme.lower() != "bearer" or not matches:
            problem = "the key is not known" if scheme.lower() == "bearer" else "no key arrived"
            raise Unauthenticated(f"{problem}; send the header Authorization: Bearer KEY")
        position, may_write = matches[0]
        if writes and not may_write:
            raise Forbidden("this key is read-only; use a read-write key to change anything")
        return f"key-{position + 1}"

    def check_browser_origin(self, host: str | None, origin: str | None) -> None:
        """Without keys, reject cross-origin requests and DNS rebinding, by which any web page could call the server."""
        if self.has_keys:
            return
        if self._on_loopback and host is not None and not _is_loopback_url(f"//{host}"):
            raise Forbidden(
                f"a server without keys answers only to localhost, not to Host {quote_truncated(host)}; set --api-key"
            )
        if origin is not None and origin.partition("://")[2] != host:
            raise Forbidden(
                f"a server without keys answers only its own pages, not Origin {quote_truncated(origin)}; set --api-key"
            )
