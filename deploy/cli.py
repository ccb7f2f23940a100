"""The `baton` command. Heavy imports wait until a command needs them."""

from contextlib import suppress
from dataclasses import fields
from typing import Annotated, Any

import typer
from typer import Argument, Option

from baton import config as c
from baton.client import DEFAULT_ADDRESS, Client
from baton.errors import UnavailableError
from baton.params import SamplingParams
from deploy import bench_cli
from deploy.reporting import one_line_errors

app = typer.Typer(
    help="Serve language models with the same answer however a request is split, batched or cached.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
)

_CLUSTER, _ENGINE, _ROUTER = c.ClusterConfig, c.EngineConfig, c.RouterConfig


def _pick(kind: type, given: dict[str, Any]) -> dict[str, Any]:
    return {field.name: given[field.name] for field in fields(kind) if field.name in given}


def _option(panel: str, text: str, *names: str) -> Any:
    return Option(*names, help=text, rich_help_panel=panel)


@app.command()
def serve(
    model: Annotated[str, Argument(help="A hub name, or a folder with safetensors.")] = _CLUSTER.model,
    host: Annotated[str, _option("Cluster", "The address that both front doors listen on.")] = _ROUTER.host,
    port: Annotated[int, _option("Cluster", "HTTP port; 0 picks a free one.")] = _ROUTER.port,
    grpc_port: Annotated[int, _option("Cluster", "gRPC port; 0 picks a free one.")] = _ROUTER.grpc_port,
    context: Annotated[int, _option("Cluster", "Context workers; 0 runs unsplit.")] = _CLUSTER.context,
    generation: Annotated[int, _option("Cluster", "Generation workers.")] = _CLUSTER.generation,
    routing: Annotated[c.Routing, _option("Cluster", "How requests are placed.")] = _ROUTER.routing,
    max_local_prefill_length: Annotated[
        int, _option("Cluster", "The most uncached tokens of a mostly cached prompt that skip the context worker.")
    ] = _ROUTER.max_local_prefill_length,
    kv_transport: Annotated[
        c.KvTransport, _option("Cluster", "auto shares memory on one host.")
    ] = _ENGINE.kv_transport,
    prompt: Annotated[str | None, _option("Cluster", "Stream an answer to this once the cluster is up.")] = None,
    load_format: Annotated[c.LoadFormat, _option("Model", "dummy makes random weights.")] = _ENGINE.load_format,
    quantization: Annotated[c.Quantization, _option("Model", "Round weights at load time.")] = _ENGINE.quantization,
    compute_dtype: Annotated[c.ComputeDtype, _option("Model", "Of matmul inputs.")] = _ENGINE.compute_dtype,
    squeeze_weights: Annotated[bool, _option("Model", "Keep bfloat16 weights in 12 bits, without loss.")] = True,
    max_model_len: Annotated[int | None, _option("Model", "Prompt plus reply; by default what fits.")] = None,
    kv_dtype: Annotated[c.KvDtype, _option("KV cache", "How keys and values are stored.")] = _ENGINE.kv_dtype,
    kv_blocks: Annotated[int | None, _option("KV cache", "Blocks in each worker's pool.")] = None,
    kv_memory_fraction: Annotated[
        float, _option("KV cache", "Without --kv-blocks, the share of free memory for all pools together.")
    ] = _ENGINE.kv_memory_fraction,
    block_size: Annotated[int, _option("KV cache", "Tokens in a block; a multiple of 16.")] = _ENGINE.block_size,
    enable_prefix_caching: Annotated[bool, _option("KV cache", "Reuse computed blocks.")] = True,
    max_num_tokens: Annotated[int, _option("Steps", "Prompt tokens in one step.")] = _ENGINE.max_num_tokens,
    max_batch_size: Annotated[int, _option("Steps", "Sequences admitted at once.")] = _ENGINE.max_batch_size,
    threads: Annotated[
        int | None, _option("Steps", "For each worker; by default busy workers share all cores.")
    ] = None,
    speculation: Annotated[c.Speculation, _option("Speculation", "Where drafts come from.")] = _ENGINE.speculation,
    draft_model: Annotated[str | None, _option("Speculation", "A smaller model with the same tokens.")] = None,
    max_draft_len: Annotated[int, _option("Speculation", "Drafts checked in one step.")] = _ENGINE.max_draft_len,
    draft_acceptance: Annotated[
        c.Acceptance, _option("Speculation", "rejection keeps the distribution, but not the bits.")
    ] = _ENGINE.draft_acceptance,
) -> None:
    """Start a cluster on this machine, and serve until Ctrl-C."""
    given = dict(locals())
    with one_line_errors(), suppress(KeyboardInterrupt):
        engine, router = _ENGINE(**_pick(_ENGINE, given)), _ROUTER(**_pick(_ROUTER, given))
        config = _CLUSTER(**_pick(_CLUSTER, given), engine=engine, router=router)
        from deploy.launch import launch

        with launch(config) as cluster:
            typer.echo(cluster.describe())
            if prompt is not None:
                typer.echo()
                _print_stream(cluster.grpc_address, prompt, SamplingParams(max_tokens=64, temperature=0, echo=True))
                typer.echo("\nStill serving. Ctrl-C stops it.")
            cluster.wait()


@app.command()
def generate(
    prompt: Annotated[str, Argument(help="The text to continue.")],
    address: Annotated[str, Option(help="The server's gRPC address.")] = DEFAULT_ADDRESS,
    max_tokens: Annotated[int | None, Option(help="By default, the room left.")] = None,
    temperature: Annotated[float, Option(help="0 is greedy.")] = SamplingParams.temperature,
    top_k: Annotated[int, Option(help="0 is no limit.")] = SamplingParams.top_k,
    top_p: float = SamplingParams.top_p,
    seed: int | None = None,
    stop: Annotated[list[str] | None, Option(help="End at this text; can be repeated.")] = None,
    ignore_eos: bool = False,
) -> None:
    """Stream a completion from a running server."""
    given = dict(locals())
    with one_line_errors():
        _print_stream(address, prompt, SamplingParams(**_pick(SamplingParams, given)))


app.command()(bench_cli.bench)
app.command()(bench_cli.plot)


def _print_stream(address: str, prompt: str, params: SamplingParams) -> None:
    with Client(address) as client:
        try:
            for news in client.stream(prompt, params):
                typer.echo("".join(output.text for output in news.outputs), nl=False)
        except UnavailableError as error:
            raise UnavailableError(f"no answer from {address}; is `baton serve` running? ({error})") from error
    typer.echo()
