"""Find all that stops a start before any weights are fetched, and name it in one message.

The command line and the config file have been read by then. This adds what only the model's config and this
machine's devices can tell.
"""

import os
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

import typer

from baton.config import DEFAULT_MODEL, ROLES, ClusterConfig, EngineConfig
from baton.config.files.reading import read_config
from baton.config.findings import Findings
from baton.config.keys import FILE_OR_WORD
from baton.config.options import OptionError
from baton.config.vllm.flags import STORED_FORMATS
from baton.errors import StartupError

if TYPE_CHECKING:
    from baton.models.architecture import Architecture


def reviewed_config(
    file: Path | None,
    flags: dict[str, Any],
    findings: Findings,
    on_this_machine: bool = False,
    loads_model: bool = True,
) -> ClusterConfig:
    """Return the config, or raise one error with every problem. `on_this_machine` says where the workers run."""
    config = read_config(file, flags, findings)
    # A line of Baton's own that is right so far is left to the start's checks, and a mere slip gets a quick answer.
    if config and loads_model and (findings.has_vllm_flags or (findings.problems and config.model != DEFAULT_MODEL)):
        _review(config, findings, on_this_machine)
    elif findings.stored_format:
        findings.note(f"--quantization {findings.stored_format}", "no checkpoint is read here, so it is not checked")
    report(findings)
    assert config
    return config


def report(findings: Findings) -> None:
    findings.raise_problems()
    for note in findings.notes:
        typer.echo(f"note: {note}", err=True)


def _review(config: ClusterConfig, findings: Findings, on_this_machine: bool) -> None:
    from baton.models import configs, hub
    from baton.models.source import Source

    _check_files(config, findings)
    native_engines = []
    for engine in [config.engine_of(role) for role in ROLES if config.count_of(role)]:
        if engine.backend == "native":
            settled = _check_device(engine, findings) if on_this_machine else None
            native_engines.append(settled or engine)
        else:
            from baton.trtllm.arguments import llm_arguments

            _without_refused(engine, partial(llm_arguments, role="generation"), findings)
    try:
        with hub.naming(config.model):
            hub.refuse_other_formats(config.model)
            config_file = hub.config_file(Source.pin(config.model, config.revision))
            settings = configs.stored_quantization(config_file.parent)
    except StartupError as error:
        if findings.problems or findings.stored_format:  # otherwise the start itself says so
            findings.refuse(str(error))
        return
    if findings.stored_format:
        _check_stored_format(findings.stored_format, settings, findings)
    for engine in native_engines:
        _check_model(config.model, config_file.parent, engine, findings)


def _check_files(config: ClusterConfig, findings: Findings) -> None:
    defaults = config.intake.generation_config
    files = {
        "--chat-template": config.intake.chat_template,
        "--generation-config": None if defaults in FILE_OR_WORD["generation_config"] else defaults,
        "--ssl-certfile": config.access.ssl_certfile,
        "--ssl-keyfile": config.access.ssl_keyfile,
    }
    for flag, file in files.items():
        if file and not os.path.exists(os.path.expanduser(file)):
            findings.refuse(f"{flag} names {file!s:.200}, and there is no such file")


def _check_stored_format(named: str, settings: Mapping[str, Any], findings: Findings) -> None:
    """vLLM would round a checkpoint of floats as it loads. Baton serves weights as they are stored."""
    from baton.models.formats.quantization import method_of

    method = method_of(settings)
    weights = [group.get("weights") or {} for group in (settings.get("config_groups") or {}).values()]
    has_fp8_groups = {(each.get("type"), each.get("num_bits")) for each in weights if each} == {("float", 8)}
    if method in STORED_FORMATS[named] or (named == "fp8" and has_fp8_groups):
        findings.note(f"--quantization {named}", "the checkpoint is stored that way, and is served as it is")
    else:
        actual = f"is stored as {method}" if method else "is not quantized"
        findings.refuse(
            f"--quantization {named} needs a checkpoint that is stored that way, and this one {actual}: "
            "serve such a checkpoint, or leave the flag out"
        )


def _check_device(engine: EngineConfig, findings: Findings) -> EngineConfig | None:
    """Return the engine with its device settled, and without the options that the device refuses."""
    from baton.engine.devices import choose_device, count_gpus

    engine = _without_refused(engine, choose_device, findings)
    with suppress(StartupError):  # it is among the problems
        settled = choose_device(engine)
        if settled.device == "cpu" and settled.gpu_memory_utilization:
            findings.note("--gpu-memory-utilization", "the workers run on a CPU; see --kv-memory-fraction")
        if settled.device == "cuda" and settled.num_ranks > count_gpus():
            asked = f"--tensor-parallel-size is {settled.tensor_parallel_size}"
            if settled.pipeline_parallel_size > 1:
                asked += f" in each of {settled.pipeline_parallel_size} stages"
            findings.refuse(f"{asked}, and this machine has {count_gpus()} GPUs")
        return settled
    return None


def _check_model(name: str, folder: Path, engine: EngineConfig, findings: Findings) -> None:
    from baton.engine.footprint import check_options
    from baton.models import configs, hub

    read = partial(configs.remember, folder, configs.CONFIG_FILES, _architecture_in, engine.max_model_len)
    try:
        with hub.naming(name):
            model = read(False)
            _without_refused(engine, partial(check_options, model), findings)
            longest = engine.max_model_len
            if longest and model.max_positions and longest > model.max_positions:
                findings.refuse(f"--max-model-len is {longest}, but the model has {model.max_positions} positions")
            if engine.speculation == "mtp":
                read(True)
    except StartupError as error:
        findings.refuse(str(error))


def _architecture_in(folder: Path, max_model_len: int | None, as_mtp: bool) -> "Architecture":
    from baton.models import configs

    return configs.architecture_of(configs.read_config(folder), max_model_len, as_mtp=as_mtp)


def _without_refused(engine: EngineConfig, check: Callable[[EngineConfig], object], findings: Findings) -> EngineConfig:
    """`check` refuses one option at a time. Add each refusal to `findings`, and return the engine without those."""
    while True:
        try:
            check(engine)
        except StartupError as error:
            findings.refuse(str(error))
            if isinstance(error, OptionError) and engine.sets(error.name):
                with suppress(OptionError):  # another option may depend on this one
                    engine = replace(engine, **{error.name: getattr(EngineConfig, error.name)})
                    continue
        return engine
