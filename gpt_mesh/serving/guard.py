"""Who may ask. On loopback, other people's web pages are the danger; elsewhere, anybody on the network."""

import hmac
import re
from dataclasses import dataclass

from starlette.datastructures import Headers
from starlette.types import ASGIApp, Receive, Scope, Send

from gpt_mesh.serving.errors import ApiError

# With any port, since a tunnel may change it.
_LOOPBACK = re.compile(r"(localhost|127(\.[0-9]{1,3}){3}|\[::1\])(:[0-9]+)?", re.IGNORECASE)


@dataclass(frozen=True)
class Guard:
    app: ASGIApp
    is_loopback: bool
    key: str | None

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        refusal = self._refusal(Headers(scope=scope), scope["path"])
        await (refusal.response() if refusal else self.app)(scope, receive, send)

    def _refusal(self, headers: Headers, path: str) -> ApiError | None:
        host = headers.get("host", "")
        if self.is_loopback and not _LOOPBACK.fullmatch(host):
            return ApiError(403, "Host: this server answers only as localhost. For other names, use --host.")
        if self.is_loopback and headers.get("origin", f"http://{host}") != f"http://{host}":
            return ApiError(403, "Origin: pages from other sites may not use this server.")
        scheme, _, given = headers.get("authorization", "").partition(" ")
        is_right = scheme.lower() == "bearer" and hmac.compare_digest(
            given.strip().encode("latin-1"), (self.key or "").encode()
        )
        # The page holds no secret, and asks for the key.
        if self.key and path != "/" and not is_right:
            return ApiError(
                401, "Send the server's key as `Authorization: Bearer KEY`.", code="invalid_api_key"
            )
        return None
