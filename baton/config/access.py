"""Who may call a cluster, and what is encrypted."""

import re
from dataclasses import dataclass
from pathlib import Path

from baton.config.options import OptionError, check_options, option

_ORIGIN = re.compile(r"\*|[a-z][a-z0-9+.-]*://[^/?#*@]+")
_DEFAULT_PORT = re.compile(r"^(https://.*(?=:443$)|http://.*(?=:80$)):\d+$")


@dataclass(frozen=True, repr=False)  # keys stay out of logs
class AccessConfig:
    api_key: str | None = option(None, "Access", "Needed for requests. Or set BATON_API_KEY.")
    admin_key: str | None = option(None, "Access", "Needed for weights, sleep and scaling. Or set BATON_ADMIN_KEY.")
    ssl_certfile: Path | None = option(None, "Access", "A PEM certificate, for TLS on both front doors.")
    ssl_keyfile: Path | None = option(None, "Access", "Its private key.")
    cluster_tls: bool = option(False, "Access", "Mutual TLS between routers, workers and the controller.")
    allowed_origins: tuple[str, ...] = option(
        (), "Access", "Web pages that may call the API, such as https://app.example."
    )

    def __post_init__(self) -> None:
        check_options(self)
        for name in ("api_key", "admin_key"):
            key = getattr(self, name)
            if key is not None and not (key and all("!" <= char <= "~" for char in key)):
                raise OptionError(name, f"must be printable ASCII without spaces, in BATON_{name.upper()} too")
        if self.api_key and self.api_key == self.admin_key:
            raise OptionError("admin_key", "must differ from --api-key")
        if (self.ssl_certfile is None) != (self.ssl_keyfile is None):
            raise OptionError("ssl_certfile", "and --ssl-keyfile go together")
        for origin in self.origins:
            if not _ORIGIN.fullmatch(origin):
                raise OptionError("allowed_origins", f"must each be * or SCHEME://HOST[:PORT], not {origin!r}")

    @property
    def origins(self) -> tuple[str, ...]:
        """As browsers send them. One value may list several, with commas or as vLLM's JSON."""
        written = (
            each
            for value in self.allowed_origins
            for each in re.split(r"^\s*\[|(?<=['\"\[])\s*\]\s*$|[\s,'\"]+", value)
        )
        return tuple(_DEFAULT_PORT.sub(r"\1", each.lower().rstrip("/")) for each in written if each)
