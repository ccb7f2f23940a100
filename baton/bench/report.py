"""A run's figures."""

from collections import Counter
from dataclasses import asdict, dataclass
from itertools import pairwise
from typing import Any

import numpy as np

from baton.bench.run import Record

FORMAT = "baton-bench/1"


@dataclass(frozen=True)
class Limits:
    """A request counts towards goodput if it keeps to both."""

    first_token_ms: float
    per_token_ms: float  # its mean time for each token after the first


def _spread(seconds: list[float]) -> dict[str, float] | None:
    if not seconds:
        return None
    ms = np.sort(seconds) * 1000
    return {f"p{share}": float(np.percentile(ms, share)) for share in (50, 90, 99)} | {
        "tail": float(ms[int(0.99 * len(ms)) :].mean()),  # the mean of the slowest 1%
        "max": float(ms[-1]),
    }


def _per_token_s(record: Record) -> float:
    return (record.arrivals_s[-1] - record.arrivals_s[0]) / max(record.output_tokens - 1, 1)


def summarize(label: str, records: list[Record], limits: Limits) -> dict[str, Any]:
    served = [record for record in records if record.error is None]
    ends = [record.sent_s + record.arrivals_s[-1] for record in served]
    duration_s = max(ends) - min(record.sent_s for record in records) if served else 0.0
    good = [
        record
        for record in served
        if 1000 * record.arrivals_s[0] <= limits.first_token_ms and 1000 * _per_token_s(record) <= limits.per_token_ms
    ]

    def rate(count: int) -> float:
        return count / duration_s if duration_s else 0.0

    return {
        "format": FORMAT,
        "label": label,
        "requests": len(records),
        "errors": dict(Counter(record.error for record in records if record.error is not None)),
        "duration_s": duration_s,
        "input_tokens": sum(record.input_tokens for record in served),
        "cached_tokens": sum(record.cached_tokens for record in served),
        "input_tok_s": rate(sum(record.input_tokens for record in served)),
        "output_tok_s": rate(sum(record.output_tokens for record in served)),
        "requests_s": rate(len(served)),
        "goodput_requests_s": rate(len(good)),
        "limits": asdict(limits),
        "first_token_ms": _spread([record.arrivals_s[0] for record in served]),
        "between_tokens_ms": _spread([b - a for record in served for a, b in pairwise(record.arrivals_s)]),
        "per_token_ms": _spread([_per_token_s(record) for record in served if record.output_tokens > 1]),
        "records": [asdict(record) for record in records],
    }


def as_text(report: dict[str, Any]) -> str:
    limits = report["limits"]
    num_failed = sum(report["errors"].values())
    lines = [
        f"{report['label']}: {report['requests']} requests in {report['duration_s']:.1f} s, {num_failed} failed",
        f"throughput  {report['output_tok_s']:.1f} output tok/s, {report['input_tok_s']:.1f} input tok/s, "
        f"{report['requests_s']:.2f} requests/s",
        f"goodput     {report['goodput_requests_s']:.2f} requests/s with the first token within "
        f"{limits['first_token_ms']:g} ms and {limits['per_token_ms']:g} ms a token",
        f"cached      {report['cached_tokens']} of {report['input_tokens']} input tokens",
        f"{'ms':16}" + "".join(f"{name:>12}" for name in ("p50", "p90", "p99", "slowest 1%", "max")),
    ]
    for name in ("first_token", "between_tokens", "per_token"):
        if spread := report[f"{name}_ms"]:
            lines.append(f"{name.replace('_', ' '):16}" + "".join(f"{value:12.1f}" for value in spread.values()))
    return "\n".join(lines + [f"{count} failed with: {error}" for error, count in list(report["errors"].items())[:5]])
