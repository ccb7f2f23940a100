"""The files beside a model's weights that say how to talk to it. The launcher reads them."""

import json
from pathlib import Path
from typing import Any

from baton.errors import StartupError
from baton.models.source import Source
from baton.router.chat.template import TemplateSource
from baton.router.intake.sampling_policy import Defaults

_TOKENIZER_CONFIG = "tokenizer_config.json"
_GENERATION_CONFIG = "generation_config.json"


def read_special_tokens(model: Source) -> dict[str, str]:
    """Return the variables that every template gets, such as `bos_token`."""
    config = _read_json(model.find("special_tokens_map.json")) | _read_json(model.find(_TOKENIZER_CONFIG))
    spelled = {key: each.get("content") if isinstance(each, dict) else each for key, each in config.items()}
    return {key: each for key, each in spelled.items() if key.endswith("_token") and isinstance(each, str)}


def read_template(model: Source, option: Path | None) -> TemplateSource | None:
    """Return the model's chat template, from where transformers would read it. `option` may name another file."""
    tokens = read_special_tokens(model)
    if option:
        return TemplateSource(_read(Path(option).expanduser()), None, tokens)
    if file := model.find("chat_template.jinja"):
        tool_use = model.find("additional_chat_templates/tool_use.jinja")
        return TemplateSource(_read(file), _read(tool_use) if tool_use else None, tokens)
    listed = _read_json(model.find(_TOKENIZER_CONFIG)).get("chat_template")
    named = {each["name"]: each["template"] for each in listed} if isinstance(listed, list) else {"default": listed}
    return TemplateSource(named["default"], named.get("tool_use"), tokens) if named.get("default") else None


def read_defaults(model: Source, option: str | None) -> Defaults:
    """Return the sampling defaults that this value of --generation-config asks for."""
    if option is None:
        return Defaults.of_model(_read_json(model.find(_GENERATION_CONFIG)))
    if option == "none":
        return Defaults()
    if option == "auto":
        file = model.find(_GENERATION_CONFIG)
    elif (path := Path(option).expanduser()).exists():
        file = path / _GENERATION_CONFIG if path.is_dir() else path
    else:
        raise StartupError(f"--generation-config must be none, auto, a file or a folder, not {option!r}")
    return Defaults.parse(_read_json(file), str(file))


def _read(file: Path) -> str:
    try:
        return file.read_text("utf-8-sig")
    except OSError as error:
        raise StartupError(f"cannot read {file}: {error.strerror}") from None
    except UnicodeDecodeError as error:
        raise StartupError(f"{file} is not UTF-8: {error}") from None


def _read_json(file: Path | None) -> Any:
    try:
        return json.loads(_read(file)) if file else {}
    except ValueError as error:
        raise StartupError(f"{file} is not JSON: {error}") from None
