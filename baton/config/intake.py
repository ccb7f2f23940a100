"""How the router turns what clients send into requests."""

import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from baton import checks
from baton.checks import MAX_TEMPLATE_KWARGS_LENGTH
from baton.config.options import OptionError, check_options, option
from baton.errors import InvalidRequestError

DEFAULT_MAX_IMAGES = 500

_HOST_NAME = re.compile(r"[a-z0-9_]([a-z0-9_.-]*[a-z0-9])?")
_IPV6_ADDRESS = re.compile(r"[0-9a-f]*:[0-9a-f]*:[0-9a-f:.]*")


@dataclass(frozen=True)
class IntakeConfig:
    served_model_name: tuple[str, ...] = option((), "API", "The model's names for clients. Replies have the first.")
    chat_template: Path | None = option(None, "API", "A Jinja file, in place of the model's chat template.")
    default_chat_template_kwargs: dict[str, Any] | None = option(
        None, "API", "Variables for the chat template, as JSON. A request's own chat_template_kwargs win."
    )
    generation_config: str | None = option(
        None,
        "API",
        "Sampling defaults: by default the model's, without its length. auto takes that too, none takes OpenAI's, "
        "and a path names another generation_config.json.",
    )
    sampling_profiles: dict[str, Any] | None = option(
        None, "API", "By name, the only sampling settings that requests may have.", flag=False
    )
    allowed_media_domains: tuple[str, ...] = option((), "Images", "The only hosts that images are fetched from.")
    limit_mm_per_prompt: dict[str, Any] | None = option(
        None, "Images", f'The most images in a request, as in {{"image": 8}}. By default {DEFAULT_MAX_IMAGES}.'
    )
    mm_processor_kwargs: dict[str, Any] | None = option(
        None, "Images", 'Size settings of the image processor, as JSON, such as {"max_pixels": 1000000}.'
    )

    def __post_init__(self) -> None:
        check_options(self)
        self._normalize_names()
        self._normalize_domains()
        self._check_template_kwargs()
        self._check_media_options()
        if self.generation_config == "":
            raise OptionError("generation_config", "is empty")
        if self.sampling_profiles is not None and self.generation_config not in (None, "none"):
            raise OptionError("generation_config", "cannot go with sampling_profiles, which never default")

    @property
    def max_images(self) -> int:
        count: int = media_counts(self.limit_mm_per_prompt or {}).get("image", DEFAULT_MAX_IMAGES)
        return count

    def _names_in(self, name: str) -> tuple[str, ...]:
        """Return the names that an option lists. Callers in Python may give one name alone, or a list."""
        given: Any = getattr(self, name)
        names = [given] if isinstance(given, str) else given or ()
        if not isinstance(names, list | tuple) or not all(isinstance(each, str) for each in names):
            raise OptionError(name, f"must be a name or a list of names, not {given!r:.100}")
        if "" in names:
            raise OptionError(name, "is empty")
        return tuple(dict.fromkeys(names))

    def _normalize_names(self) -> None:
        object.__setattr__(self, "served_model_name", self._names_in("served_model_name"))

    def _normalize_domains(self) -> None:
        hosts = tuple(each.lower().strip("[]") for each in self._names_in("allowed_media_domains"))
        for host in hosts:
            if not (_HOST_NAME.fullmatch(host) or _IPV6_ADDRESS.fullmatch(host)):
                raise OptionError(
                    "allowed_media_domains",
                    f"takes whole host names in ASCII, with no scheme or port, not {host!r:.100}",
                )
        object.__setattr__(self, "allowed_media_domains", hosts)

    def _check_media_options(self) -> None:
        for name in ("limit_mm_per_prompt", "mm_processor_kwargs"):
            if not isinstance(getattr(self, name), dict | None):
                raise OptionError(name, "must be a JSON object")
        if problem := problem_with_media_limits(self.limit_mm_per_prompt or {}):
            raise OptionError("limit_mm_per_prompt", problem)

    def _check_template_kwargs(self) -> None:
        if self.default_chat_template_kwargs is None:
            return
        try:
            kwargs = checks.json_object(MAX_TEMPLATE_KWARGS_LENGTH)("", self.default_chat_template_kwargs)
        except InvalidRequestError as error:
            raise OptionError("default_chat_template_kwargs", str(error).strip()) from None
        object.__setattr__(self, "default_chat_template_kwargs", kwargs)


def media_counts(limits: dict[str, Any]) -> dict[str, Any]:
    """Return the count for each kind of media. vLLM also takes an object, whose sizes serve only its profiling."""
    counts = {kind: limit.get("count") if isinstance(limit, dict) else limit for kind, limit in limits.items()}
    return {kind: count for kind, count in counts.items() if count is not None}


def problem_with_media_limits(limits: dict[str, Any]) -> str | None:
    """Return what is wrong with a value of --limit-mm-per-prompt, if anything is."""
    for kind, count in media_counts(limits).items():
        if kind not in ("image", "video", "audio"):
            return f"takes the keys image, video and audio, not {kind!r:.100}"
        if type(count) is not int or count < 0:
            return f"needs a whole number from 0 up for {kind}, not {count!r:.100}"
        if count and kind != "image":
            return f"can only be 0 for {kind}: Baton takes no audio or video"
    return None
