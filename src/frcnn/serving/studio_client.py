"""Fetches images from the one Label Studio that the user named.

http.client connects to the host that it is given and to no other: it follows no redirect and asks no proxy.
"""

import http.client
import json
import os
import re
from contextlib import closing
from urllib.parse import SplitResult, quote, unquote, urlsplit

from frcnn.addresses import masked
from frcnn.errors import UserError, first_line
from frcnn.serving import limits

_TOKEN_VARIABLE = "LABEL_STUDIO_API_KEY"  # the name that Label Studio's own tools read
_CONNECTIONS = {"http": http.client.HTTPConnection, "https": http.client.HTTPSConnection}
# Its files and its samples. The rest of it is an API, which a caller must not reach with our token.
_FILE_PATHS = ("/data/upload/", "/data/local-files/", "/storage-data/uploaded/", "/static/samples/")
_REMEDIES = {
    3: "Redirects are not followed: give its final address as label_studio_url.",
    4: f"Check that the image opens there, and that {_TOKEN_VARIABLE} has a valid token.",
}


class StudioClient:
    def __init__(self, url: str) -> None:
        self.url, self._token = url.rstrip("/"), os.environ.get(_TOKEN_VARIABLE, "").strip()
        address = _split(self.url)
        if not address or address.scheme not in _CONNECTIONS or not address.hostname or re.search(r"[@?#\s]", url):
            raise UserError(
                f"label_studio_url={masked(url)} is not the address of a Label Studio.\n"
                "Write it as in label_studio_url=http://localhost:8080, without a login."
            )
        if not re.fullmatch(r"[!-~]+", self._token):
            raise UserError(
                f"label_studio_url needs a token in the environment variable {_TOKEN_VARIABLE}.\n"
                "Copy one from Account & Settings in Label Studio, and set the variable to it."
            )
        self._address = address

    def image(self, link: str) -> bytes:
        """The file that a task links to."""
        return self._request("GET", self._target(link), {"Authorization": self._authorization()})

    def _target(self, link: str) -> str:
        parts = _split(link)
        if parts and (parts[:2] == ("", "") or _origin(parts) == _origin(self._address)):
            path = unquote(parts.path.removeprefix(self._address.path + "/").removeprefix("/"))
            if f"/{path}".startswith(_FILE_PATHS) and ".." not in re.split(r"[/\\;]", path):
                query = quote(parts.query, safe="%/=&+", errors="replace")
                return f"/{quote(path, errors='replace')}" + (query and f"?{query}")
        raise UserError(
            f"{masked(link)[:200]} is not a file of the Label Studio at {self.url}, and nothing else is fetched.\n"
            "Upload the images to the project, or add them as its Local Files storage."
        )

    def _authorization(self) -> str:
        """A personal access token is a JWT, which buys one that lasts for minutes. A legacy token is used as it is."""
        if self._token.count(".") != 2:
            return f"Token {self._token}"
        body = json.dumps({"refresh": self._token})
        answer = self._request("POST", "/api/token/refresh/", {"Content-Type": "application/json"}, body)
        try:
            return f"Bearer {json.loads(answer)['access']}"
        except (ValueError, KeyError, TypeError):
            raise UserError(f"{self.url} does not answer as Label Studio does.\nCheck label_studio_url.") from None

    def _request(self, method: str, target: str, headers: dict[str, str], body: str | None = None) -> bytes:
        scheme, host, prefix, *_ = self._address
        try:
            with closing(_CONNECTIONS[scheme](host, timeout=limits.MAX_SILENCE)) as connection:
                connection.request(method, prefix + target, body, headers)
                with connection.getresponse() as response:
                    content = response.read(limits.MAX_BYTES + 1)
        except (OSError, http.client.HTTPException) as error:
            raise UserError(f"cannot reach {self.url}: {first_line(error)}.\nCheck label_studio_url.") from None
        if response.status != 200:
            remedy = _REMEDIES.get(response.status // 100, "See its log.")
            raise UserError(f"Label Studio answers {response.status} {response.reason} for {target[:200]}.\n{remedy}")
        if len(content) > limits.MAX_BYTES:
            raise UserError(f"{target[:200]} is over the limit of {limits.MAX_BYTES:,} bytes.\nUse a smaller file.")
        return content


def _split(url: str) -> SplitResult | None:
    try:
        _origin(parts := urlsplit(url))
    except ValueError:
        return None
    return parts


def _origin(parts: SplitResult) -> tuple[str, str | None, int]:
    return parts.scheme, parts.hostname, parts.port or (443 if parts.scheme == "https" else 80)
