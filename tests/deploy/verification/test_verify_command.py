"""`baton verify` with real processes."""

import re
import signal
import socket
import subprocess

import psutil
import pytest
import trustme

from tests.support.adapters import adapted_model
from tests.support.clusters import BATON
from tests.support.models import FAMILIES, save_tiny_model, with_heads
from tests.support.quantized import SIZES, save_quantized_model
from tests.support.vision import REAL_VISION_MODEL, VISION_FAMILIES, save_vision_model

pytestmark = pytest.mark.acceptance

PATHS = ["batched", "split", "cached", "drafted", "preempted", "killed worker", "all at once"]
LAYOUTS = ["degree 2", "degree 6", "2 stages"]  # of a tiny model with 6 heads and 2 KV heads


def verify(*arguments):
    """Return the exit status, each path's outcome, and all that was printed."""
    done = subprocess.run([*BATON, "verify", *map(str, arguments)], stdout=subprocess.PIPE, text=True)
    print(done.stdout)
    path = rf"(?:images, )?(?:{'|'.join(PATHS)}|degree \d+|\d stages?)|images"
    outcomes = dict(re.findall(rf"^({path})  +(\S+(?: RUN)?)", done.stdout, re.MULTILINE))
    return done.returncode, outcomes, done.stdout


def test_every_path_passes_with_the_options_of_a_cluster_that_is_running(tmp_path):
    model = save_tiny_model(tmp_path / "model", **FAMILIES["qwen3.5"])
    adapted_model(model).save_pretrained(tmp_path / "red")
    trustme.CA().issue_cert("localhost").private_key_and_cert_chain_pem.write_to_path(tmp_path / "tls.pem")
    (tmp_path / "kv").mkdir(0o700)
    (tmp_path / "cluster.yaml").write_text("kv_cache_dir: kv\nssl_certfile: tls.pem\nssl_keyfile: tls.pem\n")
    with socket.create_server(("127.0.0.1", 0)) as taken:
        status, outcomes, printed = verify(
            *(model, "-c", tmp_path / "cluster.yaml", "--port", taken.getsockname()[1], "--api-key", "theirs"),
            *("--max-num-seqs", 16, "--lora-modules", f"red={tmp_path / 'red'}", "--prompt", "the quick brown fox"),
        )
    assert (status, outcomes) == (0, dict.fromkeys([*PATHS, "degree 2", "2 stages"], "same"))
    assert "no KV was written to disk" in printed
    assert not any((tmp_path / "kv").iterdir())


def test_rejection_sampling_fails_where_there_are_drafts_and_nowhere_else(tiny_folder):
    status, outcomes, printed = verify(
        tiny_folder, "--draft-acceptance", "rejection", "--context", 0, "--max-model-len", 48
    )
    expected = {"drafted": "DIFFERENT", "all at once": "DIFFERENT", "split": "skipped"}
    assert (status, outcomes) == (1, dict.fromkeys(PATHS + LAYOUTS, "same") | expected)
    assert "--draft-acceptance rejection is on" in printed


def test_roles_of_unlike_layouts_pass(tmp_path):
    model = save_tiny_model(tmp_path / "model", **with_heads(8, FAMILIES["olmo2"]))
    (tmp_path / "cluster.yaml").write_text(
        "context_servers: {tensor_parallel_size: 4}\n"
        "generation_servers: {tensor_parallel_size: 2, pipeline_parallel_size: 2}\n"
    )
    status, outcomes, printed = verify(model, "-c", tmp_path / "cluster.yaml")
    assert (status, outcomes) == (0, dict.fromkeys([*PATHS, "degree 1", "degree 4", "degree 8", "1 stage"], "same"))
    assert "outside the promise" not in printed


# Every family, and every format with one of them. `test_degrees.py` has each of them alone, and their variants.
FAMILIES_AND_FORMATS = {
    "llama3": "fp8-blocks",
    "llama-biases": "gptq-v2",
    "qwen2.5": "awq",
    "qwen3": "fp8-cut-blocks",
    "mistral-sliding": "gptq-shuffled",
    "mistral-alternating": "int4-channels",
    "granite": "fp8-channels",
    "olmo2": "int4",
    "gemma3": "fp8-tensor",
    "phi3": "int4-asymmetric",
    "smollm3": "int8-groups",
    "qwen3-moe": "fbgemm",
    "gpt-oss": "mxfp4",
    "deepseek-v4": None,
    "mixtral": "modelopt-nvfp4",
    "granite-moe": None,
    **dict.fromkeys(["glm-4.5", "deepseek-v3", "qwen3.5", "qwen3.5-moe"]),
    **dict.fromkeys(["nemotron-3", "granite-4", "qwen3-next"]),
    **dict.fromkeys(["deepseek-v3.2", "glm-5.2", "glm-4.7-flash"]),
    **dict.fromkeys(["minimax-m2", "mimo-v2", "gemma4", "gemma4-moe"]),
}


@pytest.mark.parametrize(("family", "form"), FAMILIES_AND_FORMATS.items())
def test_every_family_and_format_passes_at_its_degrees_and_in_stages(tmp_path, family, form):
    settings = with_heads(4, FAMILIES[family])
    if form:
        model, _ = save_quantized_model(tmp_path, form, **settings | SIZES)
    else:
        model = save_tiny_model(tmp_path, **settings)
    status, outcomes, _ = verify(model)
    assert (status, outcomes) == (0, dict.fromkeys([*PATHS, "degree 2", "degree 4", "2 stages"], "same"))


def same_with_images(*layouts):
    return {f"{start}{path}": "same" for start in ("", "images, ") for path in [*PATHS, *layouts]}


@pytest.mark.parametrize("family", VISION_FAMILIES)
def test_every_family_with_a_tower_passes_with_images(tmp_path, family):
    status, outcomes, _ = verify(save_vision_model(tmp_path, family))
    layouts = ["degree 2", "2 stages"] if family == "qwen3.5" else LAYOUTS  # its DeltaNet has two key heads
    assert (status, outcomes) == (0, same_with_images(*layouts))


def test_the_real_vision_model_passes_with_images():
    status, outcomes, _ = verify(REAL_VISION_MODEL)
    assert (status, outcomes) == (0, same_with_images("degree 3", "2 stages"))


def test_sequences_too_short_for_the_pictures_are_named_as_not_checked(tmp_path):
    status, outcomes, printed = verify(save_vision_model(tmp_path, "gemma3"), "--max-model-len", 64)
    assert (status, outcomes) == (0, dict.fromkeys(PATHS + LAYOUTS, "same") | {"images": "skipped"})
    assert "Not checked: images." in printed


def test_ctrl_c_leaves_no_process(tiny_folder):
    with subprocess.Popen([*BATON, "verify", tiny_folder], stderr=subprocess.PIPE, text=True) as process:
        assert any(line.startswith("Checking") for line in process.stderr)
        started = psutil.Process(process.pid).children(recursive=True)
        process.send_signal(signal.SIGINT)
        assert process.wait() == 130
        assert len(started) > 4
        assert psutil.wait_procs(started, timeout=10)[1] == []
        assert "Traceback" not in process.stderr.read()


def test_a_start_that_fails_says_why_in_one_line(tiny_folder):
    done = subprocess.run([*BATON, "verify", tiny_folder, "--state-blocks", "4"], capture_output=True, text=True)
    assert (done.returncode, done.stdout) == (1, "")
    assert done.stderr.splitlines()[-1] == "error: --state-blocks has no effect on a model without recurrent state"
