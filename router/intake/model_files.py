"""The files beside a model's weights that say how to talk to it. The launcher reads them."""

import json
from dataclasses import replace
from pathlib import Path
from typing import Any

from baton.errors import StartupError
from baton.models.source import Source
from baton.models.tokenizer.ranks import TEKKEN_TOKENS
from baton.router.chat.template import TemplateSource
from baton.router.intake.sampling_policy import Defaults

_TOKENIZER_CONFIG = "tokenizer_config.json"
_GENERATION_CONFIG = "generation_config.json"
_OWN_TEMPLATES = Path(__file__).parents[1] / "chat" / "templates"


def read_special_tokens(model: Source) -> dict[str, str]:
    """Return the variables that every template gets, such as `bos_token`."""
    return _named_tokens(model) or (dict(TEKKEN_TOKENS) if _tekken_file(model) else {})


def _named_tokens(files: Source) -> dict[str, str]:
    config = _read_json(files.find("special_tokens_map.json")) | _read_json(files.find(_TOKENIZER_CONFIG))
    spelled = {key: each.get("content") if isinstance(each, dict) else each for key, each in config.items()}
    return {key: each for key, each in spelled.items() if key.endswith("_token") and isinstance(each, str)}


def read_template(model: Source, option: Path | None) -> TemplateSource | None:
    """Return the model's chat template. `option` may name another file."""
    tokens = read_special_tokens(model)
    if option:
        return TemplateSource(_read(Path(option).expanduser()), None, tokens)
    if found := read_tokenizers_template(model):
        return replace(found, special_tokens=tokens)
    source = _template_from_elsewhere(model)
    return TemplateSource(source, None, tokens) if source else None


def read_tokenizers_template(files: Source) -> TemplateSource | None:
    """Return the template that is saved with a model's or an adapter's tokenizer, where transformers would read it."""
    tokens = _named_tokens(files)
    if file := files.find("chat_template.jinja"):
        tool_use = files.find("additional_chat_templates/tool_use.jinja")
        return TemplateSource(_read(file), _read(tool_use) if tool_use else None, tokens)
    listed = _read_json(files.find(_TOKENIZER_CONFIG)).get("chat_template")
    named = {each["name"]: each["template"] for each in listed} if isinstance(listed, list) else {"default": listed}
    return TemplateSource(named["default"], named.get("tool_use"), tokens) if named.get("default") else None


def _template_from_elsewhere(model: Source) -> str | None:
    """Return the template of a model whose tokenizer has none: its image processor's, or else one of Baton's own."""
    config = _read_json(model.find("config.json"))
    if "vision_config" in config and (file := model.find("chat_template.json")):
        source: str | None = _read_json(file).get("chat_template")
        return source
    if config.get("model_type") == "deepseek_v32":
        return _own_template("deepseek_shared", "deepseek_v32")
    if config.get("model_type") in ("deepseek_v4", "deepseek_ref"):  # SGLang's copies have the second name
        # V4's releases differ in their levels of effort, which only the encoder's text tells. Baton never runs it.
        encoder = model.find("encoding/encoding_dsv4.py")
        has_second_effort = encoder and "Reasoning Effort: Beyond maximum" in _read(encoder)
        setting = "{% set has_second_effort = true %}" if has_second_effort else ""
        return setting + _own_template("deepseek_shared", "deepseek_v4")
    if (file := _tekken_file(model)) and _read_json(file)["config"].get("version") == "v11":
        return _own_template("tekken_v11")
    return None


def _own_template(*names: str) -> str:
    return "".join(_read(_OWN_TEMPLATES / f"{name}.jinja") for name in names)


def _tekken_file(model: Source) -> Path | None:
    """Return Mistral's own file, if the model's tokenizer is read from that."""
    return None if model.find("tokenizer.json") or model.find("tiktoken.model") else model.find("tekken.json")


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
