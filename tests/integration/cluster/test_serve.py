"""The `baton` command, with Ray."""

import os
import re
import shlex
import shutil
import signal
import socket
import subprocess
import sys
from contextlib import suppress
from importlib import metadata
from itertools import filterfalse
from pathlib import Path

import psutil
import pytest

from baton import __version__
from tests.support.clusters import BATON, has_ended, served, wait_for


def baton(*arguments):
    return subprocess.run([*BATON, *map(str, arguments)], capture_output=True, text=True, check=False)


def assert_one_line(result, named):
    errors = [line for line in result.stderr.splitlines() if not re.match(r"(context|generation)-\d+: ", line)]
    assert (result.returncode, len(errors)) == (1, 1), result.stderr
    assert named in errors[0]


def unfriendly(folder):
    """It has modules of its own that are named as Baton's folders are."""
    (folder / "protos").mkdir(parents=True)
    for name in ("router", "deploy", "ctx_worker", "gen_worker"):
        (folder / f"{name}.py").write_text(f"raise SystemExit('the wrong {name}')")
    return folder


@pytest.mark.parametrize(
    "ending",
    [signal.SIGINT, *(pytest.param(each, marks=pytest.mark.acceptance) for each in (signal.SIGTERM, signal.SIGKILL))],
    ids=lambda each: each.name,
)
def test_it_serves_from_an_unfriendly_folder_and_leaves_no_process(tiny_folder, tmp_path, ending):
    unfriendly(tmp_path)
    shutil.copytree(tiny_folder, tmp_path / "my model")
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        nowhere = f"127.0.0.1:{closed.getsockname()[1]}"
        env = {name: value for name, value in os.environ.items() if name.lower() != "no_proxy"}
        env |= {"RAY_ADDRESS": nowhere, "http_proxy": f"http://{nowhere}", "https_proxy": f"http://{nowhere}"}
        env["PYTHONPATH"] = str(tmp_path)
        process = {"cwd": tmp_path, "env": env, "start_new_session": True, "stderr": subprocess.PIPE}
        with served("my model", "--kv-blocks", 9, **process) as cluster:
            assert "max model length  144 tokens" in cluster.printed
            assert cluster.http.get("/version").json() == {"version": metadata.version("baton")}
            expected = cluster.complete("The capital of France is", max_tokens=16, temperature=0)["choices"][0]["text"]
            words = ["generate", "The capital of France is", "--max-tokens=16", "--temperature=0"]
            said = subprocess.check_output([*BATON, *words, "--address", cluster.grpc_address], env=env)
            assert said.decode() == expected + "\n"
            if shutil.which("curl"):
                pasted = subprocess.check_output(shlex.split(cluster.printed.splitlines()[-1]), env=env)
                assert b'"completion_tokens":' in pasted

            family = psutil.Process(cluster.process.pid).children(recursive=True)
            workers = {psutil.Process(worker["pid"]) for worker in cluster.workers()}
            assert workers < set(family)
            (os.killpg if ending == signal.SIGINT else os.kill)(cluster.process.pid, ending)  # as Ctrl-C does
            if ending == signal.SIGKILL:
                wait_for(lambda: all(map(has_ended, workers)))
                for process in filterfalse(has_ended, family):  # Ray's own agents would take a minute to give up
                    with suppress(psutil.NoSuchProcess):
                        process.kill()
            else:
                assert cluster.process.wait() == 0
                assert all(map(has_ended, family))
                news = re.compile(r"(context|generation)-0: .*|Stopping .*|.* INFO the cluster is draining.*")
                assert [line for line in cluster.process.stderr if not news.match(line)] == []


@pytest.mark.parametrize("flag", ["--port", "--grpc-port"])
def test_a_busy_port_is_one_clear_line(tiny_folder, flag):
    with socket.create_server(("127.0.0.1", 0), reuse_port=True) as busy:
        port = busy.getsockname()[1]
        result = baton("serve", tiny_folder, "--port", 0, "--grpc-port", 0, flag, port)
    assert_one_line(result, f"127.0.0.1:{port}: Address already in use")


def test_a_missing_or_unsupported_model_is_one_clear_line(tmp_path):
    free = ["--port", 0, "--grpc-port", 0]
    assert_one_line(baton("serve", tmp_path / "nothing", *free), "neither a folder")
    (tmp_path / "config.json").write_text('{"model_type": "gpt2"}')
    assert_one_line(baton("serve", tmp_path, *free), "'gpt2'")


@pytest.mark.acceptance
def test_a_failure_inside_a_worker_is_one_clear_line(tiny_folder, tmp_path):
    folder = shutil.copytree(tiny_folder, tmp_path / "model")
    (folder / "model.safetensors").write_bytes(b"not weights")
    assert_one_line(baton("serve", folder, "--port", 0, "--grpc-port", 0), "cannot read")


def test_the_version_is_the_packages():
    assert baton("--version").stdout == f"baton {metadata.version('baton')}\n" == f"baton {__version__}\n"


def test_generate_without_a_server_is_one_clear_line():
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        assert_one_line(baton("generate", "hi", "--address", f"127.0.0.1:{closed.getsockname()[1]}"), "baton serve")


@pytest.mark.parametrize(("module", "needed"), [("baton", set()), ("baton.deploy.ray.runtime", {"ray"})])
def test_the_client_and_the_controller_import_no_slow_package_that_they_do_not_need(module, needed):
    slow = {"torch", "ray", "numba", "fastapi", "transformers", "ml_dtypes"} - needed
    code = f"import sys, {module}; assert not {slow} & set(sys.modules)"
    assert subprocess.run([sys.executable, "-c", code], check=False).returncode == 0


def can_isolate():
    tools = all(map(shutil.which, ["unshare", "ip", "strace"]))
    return tools and subprocess.run(["unshare", "--net", "true"], capture_output=True, check=False).returncode == 0


ONLY_LOOPBACK = ["unshare", "--net", "sh", "-c", 'ip link set lo up && exec "$@"', "sh"]
_ISOLATED = """
import sys
from tests.support.clusters import served
with served(sys.argv[1]) as cluster:
    assert cluster.complete("the", max_tokens=3, ignore_eos=True)["usage"]["completion_tokens"] == 3
"""


@pytest.mark.skipif(not can_isolate(), reason="needs strace, ip and the right to make a network namespace")
def test_with_only_loopback_it_serves_and_tries_no_other_address(tiny_folder, tmp_path):
    trace = tmp_path / "trace"
    tracing = ["strace", "-f", "--seccomp-bpf", "-qq", "-e", "trace=connect,bind,sendto", "-o", trace]
    subprocess.run([*ONLY_LOOPBACK, *tracing, sys.executable, "-c", _ISOLATED, tiny_folder], check=True)
    addresses = set(re.findall(r'inet_(?:addr\(|pton\(AF_INET6, )"([^"]+)"', trace.read_text(errors="replace")))
    assert {"127.0.0.1"} <= addresses <= {"127.0.0.1", "::1", "::ffff:127.0.0.1"}


_ON_EVERY_ADDRESS = """
import subprocess, sys
from tests.support.clusters import served
with served(sys.argv[1], "--host", "0.0.0.0", "--context", 0) as cluster:
    assert cluster.http.post("/v1/completions", json={"prompt": "the"}).status_code == 401
    assert b"completion_tokens" in subprocess.check_output(cluster.printed.splitlines()[-1], shell=True)
    assert cluster.client.generate("the", max_tokens=1).usage.completion_tokens == 1
"""


@pytest.mark.acceptance
@pytest.mark.skipif(not can_isolate(), reason="needs strace, ip and the right to make a network namespace")
def test_beyond_loopback_it_makes_a_key_that_its_own_curl_line_and_client_find(tiny_folder):
    subprocess.run([*ONLY_LOOPBACK, sys.executable, "-c", _ON_EVERY_ADDRESS, tiny_folder], check=True)


@pytest.mark.acceptance
@pytest.mark.timeout(1800)
@pytest.mark.parametrize("source", ["wheel", "git"])
def test_an_installed_package_serves_outside_the_checkout(tmp_path, source):
    root = Path(__file__).parents[3]
    scripts = tmp_path / "env" / "bin"
    subprocess.run([sys.executable, "-m", "venv", scripts.parent], check=True)
    package = f"git+file://{root}"
    if source == "wheel":
        subprocess.run([scripts / "pip", "wheel", "--quiet", "--no-deps", "-w", tmp_path, package], check=True)
        (package,) = tmp_path.glob("*.whl")
    subprocess.run([scripts / "pip", "install", "--quiet", "-c", root / "constraints.txt", package], check=True)
    work = unfriendly(tmp_path / "work")
    options = {"cwd": work, "env": os.environ | {"PYTHONPATH": str(work)}}
    assert subprocess.check_output([scripts / "baton", "--version"], **options).decode() == f"baton {__version__}\n"
    (installed,) = scripts.parent.glob("lib/*/site-packages/baton")
    (record,) = installed.parent.glob("baton-*.dist-info/RECORD")
    names = {line.partition("/")[0] for line in record.read_text().splitlines()}
    assert names == {"..", "baton", record.parent.name}
    for pattern in ("protos/**/*.proto", "deploy/configs/*", "deploy/grafana/*", "router/http/page/static/*"):
        assert {each.name for each in installed.glob(pattern)} == {each.name for each in root.glob(pattern)} != set()
    with served("--prompt", "The capital of France is", command=[scripts / "baton"], **options) as cluster:
        assert "Paris" in next(line for line in cluster.process.stdout if line.strip())
