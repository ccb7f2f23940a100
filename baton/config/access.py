"""Who may call a cluster, and what is encrypted."""

import re
from dataclasses import dataclass
from pathlib import Path

from baton.config.options import OptionError, check_options, option

_ORIGIN = re.compile(r"\*|[a-z][a-z0-9+.-]*://[^/?#*@]+")
_DEFAULT_PORT = re.compile(r"^(https://.*(?=:443$)|http://.*(?=:80$)):\d+$")
_HOST = re.compile(r"\*|[\w.-]+|[0-9a-f]*:[0-9a-f:.]+")


@dataclass(frozen=True, repr=False)  # without a repr, no key can reach a log
class AccessConfig:
    api_key: tuple[str, ...] | None = option(
        None, "Access", "Requests need one of these. Or set BATON_API_KEY. Beyond loopback, Baton makes one."
    )
    admin_key: str | None = option(
        None, "Access", "Needed for weights, sleep and scaling. Or set BATON_ADMIN_KEY. By default, Baton makes one."
    )
    allow_unauthenticated: bool = option(False, "Access", "Take requests without a key, also beyond loopback.")
    ssl_certfile: Path | None = option(None, "Access", "A PEM certificate, for TLS on both front doors.")
    ssl_keyfile: Path | None = option(None, "Access", "Its private key.")
    cluster_tls: bool | None = option(
        None, "Access", "Mutual TLS between routers, workers and the controller; by default under `baton up`."
    )
    allowed_origins: tuple[str, ...] = option(
        (), "Access", "Web pages that may call the API, such as https://app.example."
    )
    allowed_hosts: tuple[str, ...] = option(
        (), "Access", "Names under which a server without an API key may be called, such as that of a proxy."
    )

    def __post_init__(self) -> None:
        if isinstance(self.api_key, str):  # otherwise each of its letters would be a key
            object.__setattr__(self, "api_key", (self.api_key,))
        check_options(self)
        self._check_keys()
        if (self.ssl_certfile is None) != (self.ssl_keyfile is None):
            raise OptionError("ssl_certfile", "and --ssl-keyfile go together")
        for origin in self.origins:
            if not _ORIGIN.fullmatch(origin):
                raise OptionError("allowed_origins", f"must each be * or SCHEME://HOST[:PORT], not {origin!r}")
        for host in self.hosts:
            if not _HOST.fullmatch(host):
                raise OptionError("allowed_hosts", f"must each be * or a name such as llm.example, not {host!r}")

    def _check_keys(self) -> None:
        if self.api_key is not None and not self.api_key:
            raise OptionError("api_key", "has no value")
        admin_keys = () if self.admin_key is None else (self.admin_key,)
        for name, keys in (("api_key", self.api_key or ()), ("admin_key", admin_keys)):
            if not all(re.fullmatch("[!-~]+", key) for key in keys):
                raise OptionError(name, f"must be printable ASCII without spaces, in BATON_{name.upper()} too")
        if self.admin_key in (self.api_key or ()):
            raise OptionError("admin_key", "must differ from --api-key")
        if self.api_key and self.allow_unauthenticated:
            raise OptionError("allow_unauthenticated", "cannot go with --api-key, BATON_API_KEY or VLLM_API_KEY")

    @property
    def origins(self) -> tuple[str, ...]:
        """Return the allowed origins as browsers send them: in lower case, and without a default port."""
        return tuple(_DEFAULT_PORT.sub(r"\1", each.lower().rstrip("/")) for each in _listed(self.allowed_origins))

    @property
    def hosts(self) -> tuple[str, ...]:
        return tuple(map(host_name, _listed(self.allowed_hosts)))


def host_name(written: str) -> str:
    """Return the name in a `Host` header: `LLM.example.:8000` gives `llm.example`, and `[::1]:8000` gives `::1`."""
    found = re.fullmatch(r"\[(.*)\](?::\d*)?|([^:]*)(?::\d*)?", written)
    name = (found[1] or found[2] or "") if found else written
    return name.lower().removesuffix(".")


def _listed(values: tuple[str, ...]) -> list[str]:
    """Split values that list several names, with commas or as the JSON list that vLLM takes."""
    parts = (each for value in values for each in re.split(r"^\s*\[|(?<=['\"\[])\s*\]\s*$|[\s,'\"]+", value))
    return [each for each in parts if each]
