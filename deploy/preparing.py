"""From a config to a deployment: all that can be read, fetched and refused before a process starts."""

import os
import re
import ssl
import uuid
from dataclasses import replace
from pathlib import Path

from baton.config import ROLES, AccessConfig, ClusterConfig, Role
from baton.deploy.deployment import Deployment
from baton.deploy.fitting import fitted
from baton.deploy.securing import check_tls_covers, make_keys, uses_tls
from baton.errors import StartupError
from baton.models.architecture import Architecture
from baton.models.description import ModelDescription
from baton.models.heads import with_taps
from baton.models.source import Source
from baton.router.intake.intake import IntakeSetup
from baton.router.metrics.spans import exporter_module
from baton.storage.state import state_folder
from baton.transport import rpc
from baton.transport.trust import Certificate, Trust
from baton.worker.loaders import describe_draft, describe_model

# The launcher's variables that every process gets. Those that name a folder, such as HF_HOME, are each node's own.
_PASSED_ON = re.compile(r"HF_TOKEN|HUGGING_FACE_HUB_TOKEN|HF_ENDPOINT|HF_HUB_(?!CACHE)\w+|OTEL_\w+")


def prepare(config: ClusterConfig, on_this_machine: bool = False, has_private_ray: bool = False) -> Deployment:
    """Everything that can be refused without Ray."""
    if tls := uses_tls(config, has_private_ray):
        check_tls_covers(config)
    for port in (config.router.port, config.router.grpc_port):
        rpc.listen(config.router.host, port).close()
    made_keys = make_keys(config)
    made_keys.check_storable()
    certificate = _read_certificate(config.access)
    engine = config.engine_of("generation")
    if endpoint := config.router.otlp_traces_endpoint:
        exporter_module(endpoint)

    def check_size(model: Architecture) -> None:
        if on_this_machine:
            fitted(config, model)

    model = describe_model(config.model, engine, config.revision, check_size)
    config = replace(
        config,
        lora_modules=tuple(f"{name}={Source(path).folder or path}" for name, path in config.adapter_paths.items()),
    )
    draft = _describe_draft(config, model)
    model = with_taps(model, draft)
    if on_this_machine and engine.backend == "native":  # again, now that the draft model is known
        config = fitted(config, model.architecture, draft.architecture if draft else None)
    intake = IntakeSetup.read(config.intake, model, config.engine)
    cluster_id = uuid.uuid4().hex
    state_dir = config.state_dir and Path(config.state_dir).expanduser().absolute()
    return Deployment(
        config=config,
        model=model,
        draft=draft,
        intake=intake,
        trust=Trust.mint(tls),
        certificate=certificate,
        scratch_folder=f"/tmp/baton-{cluster_id}",
        state_folder=str(state_folder("clusters", state_dir) / f"{config.name}-{cluster_id}"),
        made_keys=made_keys,
        is_on_one_machine=has_private_ray,
        environment={name: value for name, value in os.environ.items() if _PASSED_ON.fullmatch(name)},
    )


def prepare_restart(deployment: Deployment, config: ClusterConfig) -> Deployment:
    """The same cluster with new options. Files that they name are read again."""
    if deployment.trust.certificate:
        check_tls_covers(config)
    if endpoint := config.router.otlp_traces_endpoint:
        exporter_module(endpoint)
    model = deployment.model
    has_same_draft = _drafters(config).keys() == _drafters(deployment.config).keys()
    draft = deployment.draft if has_same_draft else _describe_draft(config, model)
    if with_taps(model, draft) != model:
        raise StartupError("this drafter reads hidden states that the running workers do not keep: start a new cluster")
    return replace(
        deployment,
        config=config,
        draft=draft,
        intake=IntakeSetup.read(config.intake, deployment.model, config.engine),
        certificate=_read_certificate(config.access),
    )


def _drafters(config: ClusterConfig) -> dict[tuple[str, str | None], Role]:
    engines = {role: config.engine_of(role) for role in ROLES}
    return {(each.speculation, each.draft_model): role for role, each in engines.items() if each.has_trained_drafter}


def _describe_draft(config: ClusterConfig, model: ModelDescription) -> ModelDescription | None:
    roles = list(_drafters(config).values())
    if len(roles) > 1:
        raise StartupError("the two roles name different draft models")
    engine = config.engine_of(roles[0]) if roles else None
    return describe_draft(engine, model) if engine and engine.backend == "native" else None


def _read_certificate(access: AccessConfig) -> Certificate | None:
    if not (access.ssl_certfile and access.ssl_keyfile):
        return None
    certificate = Certificate(access.ssl_certfile.read_bytes(), access.ssl_keyfile.read_bytes())
    try:
        ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER).load_cert_chain(access.ssl_certfile, access.ssl_keyfile, password="")
    except ssl.SSLError as error:
        raise StartupError(
            f"--ssl-certfile and --ssl-keyfile must be a PEM certificate and its key, without a password: {error}"
        ) from None
    return certificate
