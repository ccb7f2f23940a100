"""Who may call a cluster, and what is encrypted."""

from dataclasses import dataclass
from pathlib import Path

from baton.config.options import OptionError, check_options, option


@dataclass(frozen=True, repr=False)  # keys stay out of logs
class AccessConfig:
    api_key: str | None = option(None, "Access", "Needed for requests. Or set BATON_API_KEY.")
    admin_key: str | None = option(None, "Access", "Needed for weights, sleep and scaling. Or set BATON_ADMIN_KEY.")
    ssl_certfile: Path | None = option(None, "Access", "A PEM certificate, for TLS on both front doors.")
    ssl_keyfile: Path | None = option(None, "Access", "Its private key.")
    cluster_tls: bool = option(False, "Access", "Mutual TLS between routers, workers and the controller.")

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
