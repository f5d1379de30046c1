"""Where a served model is, and the credentials for it, which must show up nowhere else."""

import base64
import os
import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from urllib.parse import quote, unquote, urlsplit

from onnxparity.errors import UsageError

HEADERS_VARIABLE = "ONNXPARITY_HEADERS"
_URL = re.compile(r"(https?|grpcs?)://", re.IGNORECASE)
_HTTP_PATH = re.compile(r"(.*)/v2/models/([^/]+)(?:/versions/([^/]+))?(?:/infer)?/?")
_GRPC_PATH = re.compile(r"()(?:/v2/models)?/([^/]+)(?:(?:/versions)?/([^/]+))?/?")
_HEADER_NAME = re.compile(r"[\w!#$%&'*+.^`|~-]+", re.ASCII)


def is_url(text: str) -> bool:
    return _URL.match(text) is not None


def without_credentials(text: str) -> str:
    """A URL less its user name, password and query, any of which may be a secret. Other text stays as it is."""
    return re.sub(r"(?<=://).*@|[?#].*", "", text) if is_url(text) else text


def parse_headers(lines: list[str]) -> dict[str, str]:
    pairs = [line.partition(":") for line in lines if line.strip()]
    if not all(colon for _, colon, _ in pairs):
        raise UsageError('a header should look like "Authorization: Bearer TOKEN"')
    return {name.strip(): value.strip() for name, _, value in pairs}


@dataclass(frozen=True)
class Access:
    headers: Mapping[str, str] = field(default_factory=dict, repr=False)
    ca_cert: Path | None = None


@dataclass(frozen=True)
class Address:
    name: str
    """The URL, fit to be shown."""
    scheme: str
    host: str
    prefix: str
    model: str
    version: str
    ca_cert: Path | None
    query: str = field(repr=False)
    headers: dict[str, str] = field(repr=False)
    secrets: tuple[str, ...] = field(repr=False)

    @classmethod
    def of(cls, url: str, access: Access) -> "Address":
        name = without_credentials(url)
        try:
            parts = urlsplit(url)
            is_whole = bool(parts.hostname) and parts.port != 0
        except ValueError:
            is_whole = False
        path = is_whole and (_GRPC_PATH if parts.scheme.startswith("grpc") else _HTTP_PATH).fullmatch(parts.path)
        if not path:
            raise UsageError(f"{name} should look like http://HOST:8000/v2/models/NAME or grpc://HOST:8001/NAME")
        headers = parse_headers(os.environ.get(HEADERS_VARIABLE, "").splitlines()) | dict(access.headers)
        login = [unquote(part or "") for part in (parts.username, parts.password)]
        if parts.username:
            headers["Authorization"] = f"Basic {base64.b64encode(':'.join(login).encode()).decode()}"
        if not all(
            _HEADER_NAME.fullmatch(key) and text.isascii() and text.isprintable() for key, text in headers.items()
        ):
            raise UsageError("a header holds a character that cannot be sent")
        if access.ca_cert and not access.ca_cert.is_file():
            raise UsageError(f"cannot read {access.ca_cert}: No such file")
        words = [word for value in headers.values() for word in (value, *value.split()[1:])]
        words += [login[1] or login[0], *(item.partition("=")[2] for item in parts.query.split("&"))]
        secrets = tuple(sorted({word for word in words if len(word) > 3}, key=len, reverse=True))
        host = parts.netloc.rpartition("@")[2]
        return cls(
            name,
            parts.scheme,
            host,
            path[1],
            unquote(path[2]),
            path[3] or "",
            access.ca_cert,
            parts.query,
            headers,
            secrets,
        )

    @property
    def route(self) -> str:
        """The model's path on an HTTP server."""
        return f"{self.prefix}/v2/models/{quote(self.model)}" + (f"/versions/{self.version}" if self.version else "")

    def redacted(self, text: object) -> str:
        """A server's words, in which it may have repeated what it was sent."""
        words = str(text)
        for secret in self.secrets:
            words = words.replace(secret, "***")
        return words
