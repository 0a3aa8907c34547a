"""The bearer token, and the rule that only a server on loopback may run without one."""

import hashlib
import ipaddress
import os

from skinray.errors import InputError

TOKEN_VARIABLE = "SKINRAY_TOKEN"
# Ray shows a deployment's settings in its dashboard, so only the token's digest is passed through Ray.
DIGEST_VARIABLE = "SKINRAY_TOKEN_SHA256"


def read_token() -> str | None:
    """Return the token in the environment variable SKINRAY_TOKEN, or None if it is unset or blank."""
    token = os.environ.get(TOKEN_VARIABLE, "").strip()
    if not (token.isascii() and token.isprintable()):
        raise InputError(f"{TOKEN_VARIABLE} may contain only printable ASCII characters")
    return token or None


def hash_token(token: str) -> str:
    """Return the hexadecimal SHA-256 digest of `token`."""
    return hashlib.sha256(token.encode()).hexdigest()


def is_loopback(host: str) -> bool:
    """Return whether `host` is a loopback address or `localhost`."""
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host.lower() == "localhost"


def get_required_token_digest(host: str) -> str | None:
    """Return the digest of the token that clients of a server on `host` must send, or None if they need none.

    Raises `InputError` if no token is configured and `host` is not a loopback address.
    """
    token = read_token()
    token_digest = os.environ.get(DIGEST_VARIABLE, "").strip().lower() or (token and hash_token(token))
    if not token_digest and not is_loopback(host):
        raise InputError(f"refusing to listen on {host or 'every address'} without a token: set {TOKEN_VARIABLE}")
    return token_digest
