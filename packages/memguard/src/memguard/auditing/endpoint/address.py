"""Where a served model is."""

import ipaddress
from dataclasses import KW_ONLY, dataclass
from urllib.parse import urlsplit

from memguard._common.errors import InputError

KEY_VARIABLE = "MEMGUARD_API_KEY"


@dataclass(frozen=True)
class Endpoint:
    """An OpenAI-compatible completions API. Its key is read from MEMGUARD_API_KEY.

    Attributes:
        url: Such as http://localhost:8000/v1.
        model: The server's name for the model. A server that has only one needs none.
        concurrency: The most requests at a time.
        retries: Of a failed request, after 0.5, 1, 2, ... seconds.
        timeout: Seconds to wait for a reply.
        allow_remote: Send the records' text although the host is not this machine.
    """

    url: str
    model: str | None = None
    _: KW_ONLY
    concurrency: int = 4
    retries: int = 6
    timeout: float = 300
    allow_remote: bool = False

    def __post_init__(self) -> None:
        # The URL is never quoted: it may hold a key.
        try:
            parts = urlsplit(self.url.strip())
            is_valid = parts.scheme in ("http", "https") and parts.hostname and parts.port != 0
        except ValueError:
            is_valid = False
        if not is_valid or not self.url.isascii() or " " in self.url.strip():
            raise InputError("--endpoint must be a URL such as http://localhost:8000/v1.")
        if "@" in parts.netloc or parts.query or parts.fragment:
            raise InputError(f"--endpoint takes no password or query. Put a key in {KEY_VARIABLE}.")
        if not self.allow_remote and not _is_local(parts.hostname or ""):
            raise InputError(
                f"{parts.hostname} is not this machine, and an audit sends it the records' text. "
                "Add --allow-remote if it may see them."
            )
        if not 1 <= self.concurrency <= 256 or self.retries < 0 or not self.timeout > 0:
            raise InputError("concurrency must be 1 to 256, retries 0 or more, and timeout over 0.")


def _is_local(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"
