"""The Mamba2 mixer, under the names that its families share. It is no family itself."""

from baton.errors import UnsupportedError
from baton.models.architecture import Linear, Mamba2, Norm, Vector
from baton.models.families import parts

_NO_LIMIT = 1e30  # JSON has no infinity, so some configs write a huge number for it


def mixer(
    config: parts.Config,
    module: str,
    *,
    num_heads: int,
    head_dim: int,
    num_groups: int,
    state_size: int,
    taps: int,
    eps: float,
    bias: bool,
    convolution_bias: bool,
) -> Mamba2:
    """`bias` holds for both projections."""
    least_step, largest_step = config.time_step_limit or (0, _NO_LIMIT)
    if least_step > 0 or largest_step < _NO_LIMIT:
        raise UnsupportedError("time_step_limit", config.time_step_limit)
    if num_groups < 1 or num_heads % num_groups:
        raise UnsupportedError(f"n_groups, with {num_heads} heads,", num_groups)
    hidden = config.hidden_size
    values = num_heads * head_dim
    keys = num_groups * state_size
    gate, value, key, query, decay = parts.fused(
        f"{module}.in_proj", *(Linear("", size, hidden, bias) for size in (values, values, keys, keys, num_heads))
    )
    channels = values + 2 * keys
    return Mamba2(
        query=query,
        key=key,
        value=value,
        gate=gate,
        decay=decay,
        convolution=Vector(f"{module}.conv1d.weight", channels, (1, taps)),
        convolution_bias=Vector(f"{module}.conv1d.bias", channels) if convolution_bias else None,
        log_rates=Vector(f"{module}.A_log", num_heads),
        decay_bias=Vector(f"{module}.dt_bias", num_heads),
        skips=Vector(f"{module}.D", num_heads),
        norm=Norm(Vector(f"{module}.norm.weight", values), eps),
        out=Linear(f"{module}.out_proj", hidden, values, bias),
        key_dim=state_size,
    )
