"""The hook through which Ray Serve installs skinray's middleware in its proxy. deploy/serve.yaml names it."""

from starlette.middleware import Middleware

from skinray.cluster import get_serve_http_host
from skinray.serving.auth import get_required_token_digest
from skinray.serving.availability import PROCESS_STATE, AvailabilityMiddleware, fetch_route_availability
from skinray.serving.body_buffer import BodyBufferMiddleware
from skinray.serving.middleware import AuthMiddleware, RequestLimitMiddleware


def proxy_middleware() -> list[Middleware]:
    """Return the proxy's middleware, innermost first, which is the order in which Serve applies it.

    The proxy calls this before it opens its socket, so it never listens beyond loopback without a token.
    """
    token_digest = get_required_token_digest(get_serve_http_host())
    return [
        Middleware(BodyBufferMiddleware),
        Middleware(RequestLimitMiddleware),
        Middleware(AvailabilityMiddleware, fetch_availability=fetch_route_availability, state=PROCESS_STATE),
        Middleware(AuthMiddleware, token_digest=token_digest),
    ]
