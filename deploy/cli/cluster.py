"""The commands that start and manage clusters."""

import json
import os
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Annotated, Any

import typer
from rich.console import Console
from typer import Argument, Option

from baton.admin import Admin, check_can_restart, follow_restart, new_change_id
from baton.client import Client
from baton.config import DEFAULT_MODEL, ROLES, ClusterConfig
from baton.config.changes import options_for_restart
from baton.config.files.reading import load_config
from baton.config.findings import Findings
from baton.deploy.cli.arguments.flags import with_absolute_paths, with_config_flags
from baton.deploy.cli.arguments.review import reviewed_config
from baton.deploy.cli.reporting import one_line_errors
from baton.deploy.ray.remote import ask, deployment_names, find_controller, is_this_machine, joined
from baton.errors import InvalidRequestError, StartupError
from baton.transport.keys import servers_key_in_environment
from baton.transport.startup import StartReport

ModelArgument = Annotated[
    str | None, Argument(help="A hub name, or a folder with safetensors.", show_default=DEFAULT_MODEL)
]
FileOption = Annotated[Path | None, Option("--config", "-c", help="A YAML file of settings, which flags override.")]
_Address = Annotated[str | None, Option(help="Ray's head, as HOST:PORT.", show_default="RAY_ADDRESS, or auto")]
_Name = Annotated[str | None, Option(help="The deployment, if there are several.")]
_Router = Annotated[str | None, Option(help="Go through a router's gRPC address, and not through Ray.")]
_Authority = Annotated[Path | None, Option(help="With --router: the certificate authority to trust.")]


def _config(
    file: Path | None, model: str | None, flags: dict[str, Any], findings: Findings, on_this_machine: bool = True
) -> ClusterConfig:
    """A key in the environment counts only where neither a flag nor the file has one."""
    config = reviewed_config(file, flags | ({} if model is None else {"model": model}), findings, on_this_machine)
    access = config.access
    if access.api_key is None and (api_key := servers_key_in_environment()) is not None:
        access = replace(access, api_key=(api_key,))
    if access.admin_key is None and (admin_key := os.environ.get("BATON_ADMIN_KEY")):
        access = replace(access, admin_key=admin_key)
    return replace(config, access=access)


def _ray_address(address: str | None) -> str:
    return address or os.environ.get("RAY_ADDRESS") or "auto"


@with_config_flags
def serve(
    flags: dict[str, Any],
    findings: Findings,
    model: ModelArgument = None,
    file: FileOption = None,
    prompt: Annotated[str | None, Option(help="Stream an answer to this once the cluster is up.")] = None,
    until_stdin_closes: Annotated[bool, Option("--until-stdin-closes", hidden=True)] = False,
    report_fd: Annotated[int | None, Option(hidden=True)] = None,
) -> None:
    """Start a cluster on this machine, and serve until Ctrl-C."""
    with one_line_errors(), suppress(KeyboardInterrupt), StartReport(report_fd) as report:
        config = _config(file, model, flags, findings)
        if "name" in flags:
            raise StartupError("--name is for `baton up`, where deployments share a Ray cluster")
        if prompt is not None and config.access.ssl_certfile:
            raise StartupError("--prompt cannot be used with --ssl-certfile: use `baton generate`")
        from baton.deploy.cli.banner import banner, sample_settings, urls_of
        from baton.deploy.launch import launch

        with launch(config, until_stdin_closes) as cluster:
            typer.echo(banner(cluster.deployment, cluster.summary, asked=config))
            report.serving(*urls_of(cluster.deployment, cluster.summary.routers[0]))
            if prompt is not None:
                typer.echo()
                with Client(cluster.summary.routers[0].grpc, cluster.deployment.access.admin_key) as client:
                    for news in client.stream(prompt, echo=True, **sample_settings(cluster.deployment, 64)):
                        typer.echo("".join(output.text for output in news.outputs), nl=False)
                typer.echo("\n\nStill serving. Ctrl-C stops it.")
            cluster.wait()


@with_config_flags
def tune(flags: dict[str, Any], findings: Findings, model: ModelArgument = None, file: FileOption = None) -> None:
    """Time the kernels' shapes for a model on this GPU, and keep the quickest of those that change no answer."""
    with one_line_errors():
        config = _config(file, model, flags, findings)
        engines = [config.engine_of(role) for role in ROLES if config.count_of(role)]
        if any(engine.backend != "native" for engine in engines):
            raise StartupError("`baton tune` is for Baton's own kernels, and not for --backend tensorrt_llm")
        from baton.engine import loading
        from baton.worker.loaders import describe_model

        for engine in engines[:1] if engines[0] == engines[-1] else engines:
            for line in loading.tune(partial(describe_model, config.model, engine, config.revision), engine):
                typer.echo(line)


@with_config_flags
def up(
    flags: dict[str, Any],
    findings: Findings,
    model: ModelArgument = None,
    file: FileOption = None,
    address: _Address = None,
) -> None:
    """Deploy on a Ray cluster, and return once it serves. Run it on one of that cluster's nodes."""
    with one_line_errors():
        config = _config(file, model, flags, findings, on_this_machine=False)
        from baton.deploy.cli.banner import banner
        from baton.deploy.launch import catch_signals, start
        from baton.deploy.preparing import prepare

        with joined(_ray_address(address)):
            _check_free(config.name)
            catch_signals()
            deployment = prepare(config, on_this_machine=is_this_machine())
            _check_free(config.name)  # a download takes long, and a start ends all that has this name
            cluster = start(deployment, name=config.name, lifetime="detached")
            typer.echo(banner(cluster.deployment, cluster.summary, asked=config))


def _check_free(name: str) -> None:
    if name in deployment_names():
        raise StartupError(f"{name!r} is deployed already: run `baton down`, or choose another --name")


def _check_way(address: str | None, name: str | None, router: str | None, tls_ca: Path | None) -> None:
    if router is not None and (address is not None or name is not None):
        raise InvalidRequestError("--router leads to one cluster, so it takes no --address or --name")
    if router is None and tls_ca is not None:
        raise InvalidRequestError("--tls-ca needs --router")


def _ask(
    address: str | None, name: str | None, router: str | None, tls_ca: Path | None, counts: tuple[Any, Any] | None
) -> Any:
    """Scale to `counts`, if any. Return the cluster's status."""
    _check_way(address, name, router, tls_ca)
    if router is not None:
        with Admin(router, tls_ca=tls_ca) as admin:
            if counts:
                admin.scale(*counts)
            return admin.status()
    with joined(_ray_address(address)):
        from baton.deploy.control.controller import Controller

        _, controller = find_controller(name)
        if counts:
            ask(controller, Controller.scale, counts[0], counts[1], new_change_id())
        return ask(controller, Controller.status)


def _print_status(info: dict[str, Any]) -> None:
    from baton.deploy.cli.banner import status_lines

    for line in status_lines(info):
        Console(highlight=False, emoji=False, width=200).print(line)


def status(
    address: _Address = None,
    name: _Name = None,
    router: _Router = None,
    tls_ca: _Authority = None,
    as_json: Annotated[bool, Option("--json", help="Print what /cluster_info gives.")] = False,
) -> None:
    """List a cluster's routers and workers."""
    with one_line_errors():
        info = _ask(address, name, router, tls_ca, None)
    if as_json:
        typer.echo(json.dumps(info, indent=2))
    else:
        _print_status(info)


def scale(
    context: Annotated[int | None, Option(help="Context workers.")] = None,
    generation: Annotated[int | None, Option(help="Generation workers.")] = None,
    address: _Address = None,
    name: _Name = None,
    router: _Router = None,
    tls_ca: _Authority = None,
) -> None:
    """Add, drain or switch workers while the cluster serves."""
    with one_line_errors():
        _print_status(_ask(address, name, router, tls_ca, (context, generation)))


@with_config_flags
def restart(
    flags: dict[str, Any],
    file: FileOption = None,
    address: _Address = None,
    router: _Router = None,
    tls_ca: _Authority = None,
) -> None:
    """Replace every process, one at a time, with the code now installed. Flags change options; a file sets all."""
    with one_line_errors():
        name = flags.pop("name", None)
        _check_way(address, name, router, tls_ca)
        options = with_absolute_paths(flags)
        if file:
            options = options_for_restart(load_config(file, options))
        name = name or options.get("name")
        options = json.loads(json.dumps({key: options[key] for key in options if key != "name"}, default=str))
        if router is not None:
            with Admin(router, tls_ca=tls_ca) as admin:
                _print_progress(admin.restart_with_progress(options))
        else:
            with joined(_ray_address(address)):
                _print_progress(_restart_through_ray(name, options))
    typer.echo("Every process has been replaced.")


def _restart_through_ray(name: str | None, options: dict[str, Any]) -> Iterator[str]:
    from baton.deploy.control.controller import Controller

    _, controller = find_controller(name)
    check_can_restart(ask(controller, Controller.status))
    change_id = new_change_id()
    number = ask(controller, Controller.restart, options, change_id)
    yield from follow_restart(number, partial(ask, controller, Controller.status))
    ask(controller, Controller.await_change, change_id)


def _print_progress(lines: Iterator[str]) -> None:
    try:
        for line in lines:
            typer.echo(f"Restarting: {line}")
    except KeyboardInterrupt:
        typer.echo("A restart that has begun goes on without this command. `baton status` shows it.", err=True)
        raise


def down(address: _Address = None, name: _Name = None) -> None:
    """Let running requests finish, and remove a deployment. Ray itself keeps running."""
    with one_line_errors(), joined(_ray_address(address)):
        from baton.deploy.control.controller import Controller
        from baton.deploy.ray.succession import cluster_names, remove_cluster

        names = cluster_names() | {*deployment_names()}
        meant = names & {name} if name else names
        if len(meant) == 1 and meant.isdisjoint(deployment_names()):  # Ray could not start another controller
            remove_cluster(meant.pop())
        else:
            name, controller = find_controller(name)
            try:
                ask(controller, Controller.stop)
            finally:
                remove_cluster(name, controller)
    typer.echo("Baton is down.")
