"""Access control. The policy is read from the environment, so no config file holds the token."""

import hmac
import ipaddress
import os
import re
from dataclasses import dataclass, field

from starlette.datastructures import Headers
from starlette.types import Scope

from unhaze.errors import ConfigError
from unhaze.serve.errors import HttpError

TOKEN_VARIABLE = "UNHAZE_API_TOKEN"
NO_AUTH_VARIABLE = "UNHAZE_NO_AUTH"

# Health probes cannot send a token, and a browser must load the page before it can prompt for one.
_PUBLIC_PATHS = ("/", "/healthz", "/-/healthz", "/openapi.json", "/samples")
_PUBLIC_PREFIXES = ("/page/", "/samples/")
_PROXY_HEADER = re.compile(r"forwarded|via|x-real-ip|x-forwarded-.*", re.IGNORECASE)
_HOST_HEADER = re.compile(r"(?:\[(?P<ipv6>[0-9a-f:.]+)\]|(?P<name>[\w.-]+))(?::\d*)?", re.ASCII)


@dataclass(frozen=True)
class AccessPolicy:
    token: str = field(default="", repr=False)
    no_auth: bool = False
    """Accept remote and proxied requests when `token` is empty."""

    @classmethod
    def from_environment(cls) -> "AccessPolicy":
        # A token read from a file or a Kubernetes secret often ends in a newline.
        token = os.environ.get(TOKEN_VARIABLE, "").strip()
        return cls(token, os.environ.get(NO_AUTH_VARIABLE) == "1")

    def check_host(self, host: str) -> None:
        """Raise `ConfigError` if a server bound to the address `host` would reject all of its clients."""
        if not (self.token.isascii() and self.token.isprintable()):
            raise ConfigError(f"{TOKEN_VARIABLE} must be printable ASCII, since it is sent in a header")
        if not (self.token or self.no_auth or _is_loopback_address(host)):
            raise ConfigError(f"other machines can reach {host}: set {TOKEN_VARIABLE}, or pass --no-auth")

    def check_request(self, scope: Scope) -> None:
        path = scope["path"]
        is_public = path in _PUBLIC_PATHS or path.startswith(_PUBLIC_PREFIXES)
        if not (is_public and scope["method"] in ("GET", "HEAD")):
            self.check_client(scope)

    def check_client(self, scope: Scope) -> None:
        """Raise `HttpError` unless the client may use the API, whichever path it requests."""
        if self.token:
            scheme, _, credentials = Headers(scope=scope).get("authorization", "").partition(" ")
            is_match = hmac.compare_digest(credentials.strip().encode(), self.token.encode())
            if scheme.lower() != "bearer" or not is_match:
                raise HttpError(401, "send this server's token in the header 'Authorization: Bearer TOKEN'")
        elif not self.no_auth:
            _check_local_client(scope)


def _check_local_client(scope: Scope) -> None:
    """Reject a request from another machine, from a reverse proxy, or through DNS rebinding."""
    headers = Headers(scope=scope)
    # A Serve config can bind to any address, so `check_host` alone is not sufficient.
    if not _is_loopback_address(scope["server"][0]):
        raise _build_no_token_error(401, "answers on loopback only")
    if proxy_header := next(filter(_PROXY_HEADER.fullmatch, headers), None):
        raise _build_no_token_error(403, f"refuses a request that a proxy forwarded (header {proxy_header})")
    if not _is_loopback_host(headers.get("host", "")):
        raise _build_no_token_error(403, "requires the Host header to be localhost or a loopback address")


def _build_no_token_error(status: int, rule: str) -> HttpError:
    remedy = f"start it with {TOKEN_VARIABLE} set, or with --no-auth ({NO_AUTH_VARIABLE}=1)"
    return HttpError(status, f"this server has no token, so it {rule}: {remedy}")


def _is_loopback_host(host_header: str) -> bool:
    """Names are not resolved: with DNS rebinding, any name can resolve to loopback."""
    match = _HOST_HEADER.fullmatch(host_header.lower())
    if match is None:
        return False
    host = match["ipv6"] or match["name"].removesuffix(".")
    return host.rpartition(".")[2] == "localhost" or _is_loopback_address(host)


def _is_loopback_address(text: str) -> bool:
    try:
        address = ipaddress.ip_address(text)
    except ValueError:
        return False
    return (getattr(address, "ipv4_mapped", None) or address).is_loopback
