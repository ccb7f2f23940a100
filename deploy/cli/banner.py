"""What the operator is told about a cluster: once it is up, and on `baton status`."""

import json
import shlex
from typing import Any

from rich.markup import escape
from rich.table import Table

from baton.config import ClusterConfig
from baton.deploy.deployment import Deployment, Summary, WorkerSummary
from baton.models.architecture import Architecture, parts_of
from baton.models.rope import Rope
from baton.router.access import is_loopback
from baton.transport.keys import KeyName, key_file
from baton.transport.members import RouterEndpoint

_COLUMNS = "id", "role", "state", "address", "pid", "running", "blocks_in_use", "restarts"


def urls_of(deployment: Deployment, router: RouterEndpoint) -> tuple[str, str]:
    """Return the addresses that clients are given, for HTTP and for gRPC."""
    if deployment.certificate:
        return f"https://{router.http}", f"grpcs://{router.grpc}"
    return f"http://{router.http}", router.grpc


def banner(deployment: Deployment, summary: Summary, asked: ClusterConfig) -> str:
    model = deployment.model
    commit = f" at commit {model.commit}" if model.commit else ""
    lines = [f"Baton is serving {model.name}{commit}"]
    for router in summary.routers:
        http_url, grpc_address = urls_of(deployment, router)
        lines += [f"  HTTP     {http_url}", f"  gRPC     {grpc_address}"]
    url = urls_of(deployment, summary.routers[0])[0]
    lines.append(f"  Open {url} in a browser for a live page, where you can try a prompt.")
    for worker in summary.workers:
        member = worker.member
        engine = worker.engine
        ranks = f"{engine.tensor_parallel_size} ranks on " if engine.tensor_parallel_size > 1 else ""
        if engine.pipeline_parallel_size > 1:
            ranks = f"{engine.pipeline_parallel_size} stages {'of ' + ranks if ranks else 'on '}"
        pool = f", {worker.num_blocks} KV blocks of {engine.block_size} tokens" if worker.num_blocks else ""
        lines.append(f"  {member.id}  pid {member.pid} at {member.address}, {ranks}{worker.processor}{pool}")
        lines += [f"    stage {index}  pid {each.pid} on {each.host}" for index, each in enumerate(member.stages)]
    if asked.context and not deployment.config.context:
        lines.append("  It runs unsplit, as with --context 0, because two copies of the model do not fit this machine.")
    lines.append(f"  max model length  {summary.max_model_len} tokens")
    dtypes = {worker.engine.compute_dtype for worker in summary.workers if worker.engine.backend == "native"}
    lines += [*(f"  compute dtype  {dtype}" for dtype in sorted(dtypes)), *deployment.intake.describe()]
    lines += _long_rope(model.architecture)
    lines += [f"  Answers are not exact: {reason}." for reason in inexactness(summary.workers)]
    access_lines, key = _access(deployment, summary.routers[0])
    body = shlex.quote(json.dumps({"prompt": "The capital of France is", **sample_settings(deployment, 16)}))
    header = f' -H "Authorization: Bearer {key}"' if key else ""
    return "\n".join([*lines, *access_lines, "Try it:", f"  curl --noproxy '*' {url}/v1/completions{header} -d {body}"])


def _access(deployment: Deployment, router: RouterEndpoint) -> tuple[list[str], str | None]:
    """Return the lines that say where the keys are, and how a shell gets the API key. No key itself is printed."""
    host = deployment.config.router.host

    def file_of(name: KeyName) -> str:
        return shlex.quote(str(key_file(name, host, router.grpc_port)))

    lines = [f"  The admin key is in {file_of('admin-key')}"] if deployment.made_keys.admin_key else []
    if deployment.made_keys.api_key:
        lines.append(f"  Requests need the API key in {file_of('api-key')}")
        return lines, f"$(cat {file_of('api-key')})"
    if deployment.access.api_key:
        return lines, "$BATON_API_KEY"
    if not is_loopback(host):
        lines.append("  Anyone who reaches this address can send requests, as --allow-unauthenticated asks.")
    return lines, None


def _long_rope(model: Architecture) -> list[str]:
    rope = next(parts_of(model, Rope), None)
    if not (rope and rope.short_length):
        return []
    if rope.frequencies == rope.short_frequencies:
        return ["  LongRoPE uses its short factors for every request."]
    return [f"  LongRoPE uses its long factors for every request; --max-model-len {rope.short_length} takes the short."]


def sample_settings(deployment: Deployment, max_tokens: int) -> dict[str, Any]:
    """Return the settings of a sample request, which is greedy unless profiles pin the temperature."""
    return {"max_tokens": max_tokens} | ({} if deployment.config.intake.sampling_profiles else {"temperature": 0})


def inexactness(workers: list[WorkerSummary]) -> list[str]:
    """List the reasons why a request's bits could depend on how it is served."""
    engines = [worker.engine for worker in workers]
    processors = {name for worker in workers for name in (worker.processor, *worker.stage_processors)}
    reasons = {
        "TensorRT-LLM's results depend on the batch": any(each.backend != "native" for each in engines),
        "--draft-acceptance rejection is on": any(each.draft_acceptance == "rejection" for each in engines),
        "the workers run on different kinds of processor": len(processors) > 1,
    }
    for worker in workers:
        degree = worker.engine.tensor_parallel_size
        reason = f"--tensor-parallel-size {degree} cannot keep the model's order of sums, so other degrees' bits differ"
        reasons[reason] = worker.engine.backend == "native" and not worker.has_exact_degree
    return [reason for reason, holds in reasons.items() if holds]


def status_lines(info: dict[str, Any]) -> list[str | Table]:
    table = Table(*(name.replace("_", " ") for name in _COLUMNS), box=None, pad_edge=False)
    for worker in info["workers"]:
        table.add_row(*("-" if worker.get(name) in (None, "") else escape(str(worker[name])) for name in _COLUMNS))
        for index, stage in enumerate(worker.get("stages", ())):
            cells = {"id": f"  stage {index}", "address": stage["host"], "pid": str(stage["pid"])}
            table.add_row(*(escape(cells.get(name, "")) for name in _COLUMNS))
    head = f"{info['state']}, weights {info['weights_version']}, {info['queued']} queued"
    head += f", controller pid {info['controller']['pid']}"
    restart = info["restart"]
    if restart["state"] != "done":
        head += f"\nrestart {restart['number']} {restart['state']}: {restart['error'] or restart.get('progress')}"
    routers = [f"{each['id']}  HTTP {each['http']}  gRPC {each['grpc']}  pid {each['pid']}" for each in info["routers"]]
    return [*map(escape, [head, *routers]), table]
