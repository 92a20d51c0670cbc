"""Network addresses. Any part of one may be a secret, so only what is known to be harmless is printed or written."""

import re
from urllib.parse import urlsplit

from frcnn.errors import UserError

MASK = "***"

_STREAM_SCHEMES = ("rtsp", "rtsps", "http", "https")
# In a text, an address ends at a space or before the next one of a list. A password may hold spaces, up to its @.
_NOT_THE_NEXT = r"""(?!["']?[,\s]["']?\w+://)"""
_ADDRESS = re.compile(rf"\b[\w+]+://(?:[^/:\s]*:(?!\d+[/\s,]|/)(?:{_NOT_THE_NEXT}.)*@)?(?:{_NOT_THE_NEXT}\S)*")
_PARTS = re.compile(r"(?s)(?:([^/?#]*)@)?([^/?#]*)([^?#]*)(?:\?([^#]*))?(#.*)?")

# What is safe to show.
_USER = re.compile(r"(admin|root|user)(?=:.)")
_HOST = re.compile(r"([\w.-]*|\[[0-9a-fA-F:.]+\])(:(\d+|port)?)?")
_FOLDER = re.compile(r"(?i)(live|stream(s|ing)?|ch(annels?)?|cam(era)?|videos?|media|hls|mjpg|h264|cgi-bin)?\d{0,2}")
_WORD = r"[A-Z]?[a-z]{0,11}\d{0,3}"
_FILE = re.compile(rf"(?=[^.]{{0,12}}(\.|$)){_WORD}([-_]{_WORD})?(\.[a-z0-9]{{2,5}})?")
_FIELD = re.compile(r"(?i)(channel|subtype|stream|camera|fps)=\d{1,3}|resolution=\d+x\d+")
_FIELD_NAME = re.compile(r"[A-Za-z_-]{1,20}=(?=[^=])")


def masked(text: str) -> str:
    """`text` without the credentials and query values of its addresses. Of a camera's, the path is masked too."""

    def mask(found: re.Match[str]) -> str:
        url = found[0].rstrip("\"'`]),.:;")
        return _masked_url(url, is_stream=url.lower().startswith(("rtsp", "rtmp"))) + found[0][len(url) :]

    return _ADDRESS.sub(mask, text)


def _masked_url(url: str, *, is_stream: bool) -> str:
    scheme, _, rest = url.partition("://")
    parts = _PARTS.fullmatch(rest)
    assert parts, "each part is optional"
    login, host, path, query, fragment = parts.groups()
    # A / or ? in a password cuts it in two, and its start then passes for the host.
    is_ambiguous = "@" in rest[parts.end(2) :] and (is_stream or login is not None or ":" in host)
    if is_ambiguous or not _HOST.fullmatch(host):
        return f"{scheme}://{MASK}"
    shown = f"{scheme}://"
    if login is not None:
        shown += f"{user[0]}:{MASK}@" if (user := _USER.match(login)) else f"{MASK}@"
    shown += host + (_masked_path(path) if is_stream else re.sub(r"[^/]*[=;].*", MASK, path) if host else path)
    if query is not None:
        shown += "?" + "&".join(map(_masked_field, query.split("&")))
    return shown + (f"#{MASK}" if fragment else "")


def _masked_path(path: str) -> str:
    """Cameras take logins and keys in the path as well, so only usual folders and a short, plain last part stay."""
    *folders, file = path.split("/")
    shown = [folder if _FOLDER.fullmatch(folder) else MASK for folder in folders]
    return "/".join([*shown, file if _FILE.fullmatch(file) else MASK])


def _masked_field(field: str) -> str:
    if not field or _FIELD.fullmatch(field):
        return field
    return name[0] + MASK if (name := _FIELD_NAME.match(field)) else MASK


class Address:
    """A stream, or a file on a server. Only `url` has its secrets."""

    def __init__(self, url: str, *, repeat: int = 0) -> None:
        """`repeat` counts the earlier addresses that look the same once they are masked."""
        self.url, self._repeat = url, repeat
        try:
            parts = urlsplit(url)
            host, _ = parts.hostname, parts.port
        except ValueError:
            host = None
        if url.partition("://")[0] not in _STREAM_SCHEMES:
            schemes = ", ".join(f"{scheme}://" for scheme in _STREAM_SCHEMES)
            raise UserError(f"source {self} is not read.\nAn address starts with {schemes}. Download any other first.")
        if not host:
            raise UserError(
                f"source {self} is not a valid address.\n"
                "Write it as rtsp://user:password@host:port/path, with %2F, %3F and %23 for /, ? and # in a password."
            )

    def __repr__(self) -> str:
        return _masked_url(self.url, is_stream=True) + (f" ({self._repeat + 1})" if self._repeat else "")

    @property
    def file_name(self) -> str:
        """The host and the last part of the path, as a name that every file system takes."""
        shown = _masked_url(self.url, is_stream=True).partition("://")[2].rpartition("@")[2]
        host, *path = re.split("[?#]", shown)[0].rstrip("/").split("/")
        return re.sub(r"[^\w.-]+", "_", "_".join([host, *path[-1:]])).strip("_.") or "stream"
