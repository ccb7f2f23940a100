import json

import numpy as np
import pytest
from typer.testing import CliRunner

from baton import InvalidRequestError
from baton.bench.report import Limits, summarize
from baton.bench.run import Record
from baton.bench.workloads import Prompts, read_trace, synthetic
from baton.deploy.cli.app import app
from tests.integration.cluster.test_serve import assert_one_line, baton

PROMPTS = Prompts(seed=0, max_token_id=299)
ROWS = [
    {"timestamp": 1000, "input_length": 1024, "output_length": 64, "hash_ids": [0, 1]},
    {"timestamp": 3000, "input_length": 1280, "output_length": 3, "hash_ids": [0, 1, 2]},
    {"timestamp": 5000, "input_length": 800, "output_length": 96, "hash_ids": [0, 3]},
]
TRACE = "".join(json.dumps(row) + "\n" for row in ROWS)


def trace(tmp_path, content):
    path = tmp_path / "trace.jsonl"
    path.write_bytes(content if isinstance(content, bytes) else content.encode())
    return read_trace(path, PROMPTS, time_scale=0.5, length_scale=1 / 32, limit=None)


def test_a_scaled_trace_keeps_its_shared_prefixes(tmp_path):
    first, second, third = items = trace(tmp_path, TRACE)
    assert [(item.start_s, len(item.prompt_ids), item.output_len) for item in items] == [
        (0, 32, 2),
        (1, 40, 1),
        (2, 25, 3),
    ]
    assert second.prompt_ids[:32] == first.prompt_ids
    assert third.prompt_ids[:16] == first.prompt_ids[:16]
    assert third.prompt_ids[16:] != first.prompt_ids[16:25]


def test_a_trace_saved_on_windows_reads_the_same(tmp_path):
    assert trace(tmp_path, "\ufeff" + TRACE.replace("\n", "\r\n \r\n").replace("1024", "1024.0")) == trace(
        tmp_path, TRACE
    )


@pytest.mark.parametrize(
    ("content", "named"),
    [
        (TRACE + "{", "line 4"),
        (TRACE.replace("1280", '"many"'), "line 2: input_length"),
        (TRACE.replace("[0, 3]", "[0]"), "line 3: 1 hash_ids"),
        (TRACE.encode("utf-16"), "not UTF-8"),
        ("\n", "no requests"),
    ],
    ids=lambda value: value[-12:],
)
def test_a_bad_trace_is_refused_with_the_place(tmp_path, content, named):
    with pytest.raises(InvalidRequestError, match=named):
        trace(tmp_path, content)


def test_poisson_gaps_have_the_mean_and_spread_of_their_rate():
    gaps = np.diff([item.start_s for item in synthetic(PROMPTS, 4000, 1, 1, rate=5)])
    assert (gaps.mean(), gaps.std()) == pytest.approx((0.2, 0.2), rel=0.08)


def test_figures_follow_from_the_times():
    records = [
        Record(0, 10, [0.1, 0.11, 0.12], 3, 4),
        Record(1, 10, [0.3, 0.31, 0.32], 3),  # a late first token
        Record(1, 10, [0.2, 0.21, 1.0], 3),  # slow tokens
        Record(1, 10, error="refused"),
    ]
    report = summarize("run", records, Limits(first_token_ms=250, per_token_ms=20))
    assert (report["duration_s"], report["output_tok_s"], report["goodput_requests_s"]) == (2, 4.5, 0.5)
    assert (report["first_token_ms"]["p50"], report["between_tokens_ms"]["tail"]) == pytest.approx((200, 790))
    assert (report["errors"], report["cached_tokens"]) == ({"refused": 1}, 4)


@pytest.mark.slow
def test_bench_measures_both_front_doors_and_plot_compares_them(split, tmp_path):
    (tmp_path / "trace.jsonl").write_text(TRACE)
    loads = {
        split.http.base_url: (
            ["--request-rate", 100, "--num-prompts", 3, "--input-len", 20, "--output-len", 5],
            [5] * 3,
        ),
        f"grpc://{split.grpc_address}": (
            ["--trace", tmp_path / "trace.jsonl", "--time-scale", 0, "--length-scale", 1 / 32],
            [2, 1, 3],
        ),
    }
    files = [tmp_path / "http.json", tmp_path / "grpc.json"]
    for (url, (options, lengths)), file in zip(loads.items(), files, strict=True):
        with split.counting() as grew:
            result = baton("bench", "--url", url, "--max-token-id", 299, "--json", file, "--label", "$x^$", *options)
        assert (result.returncode, "0 failed" in result.stdout) == (0, True), result.stderr
        report = json.loads(file.read_text())
        assert [record["output_tokens"] for record in report["records"]] == lengths
        assert report["input_tokens"] == grew["prompt_tokens_computed"]
    assert CliRunner().invoke(app, ["plot", *map(str, files), "-o", str(tmp_path / "runs.png")]).exit_code == 0
    assert (tmp_path / "runs.png").read_bytes().startswith(b"\x89PNG")


def test_refused_requests_are_reported_and_fail_the_run(split):
    result = baton("bench", "--url", split.http.base_url, "--num-prompts", 2, "--max-token-id", 299, "--input-len", 600)
    assert (result.returncode, "2 failed with: HTTP 400" in result.stdout) == (1, True)


def test_an_option_that_would_be_ignored_is_refused():
    assert_one_line(baton("bench", "--workload", "solo", "--input-len", 5), "--input-len has no effect with --workload")


def test_a_json_array_as_a_trace_is_named(tmp_path):
    (path := tmp_path / "trace.json").write_text(' \n[\n {"timestamp": 0}\n]')
    with pytest.raises(InvalidRequestError, match="one JSON array, not JSONL"):
        read_trace(path, None, 1, 1, None)
