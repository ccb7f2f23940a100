"""The real LiteLLM and LangChain. They call outside hosts, so they and the cluster get a network of their own."""

import subprocess
import sys

import pytest

from tests.integration.api.test_chat import SCRIPTS
from tests.integration.cluster.test_serve import ONLY_LOOPBACK, can_isolate
from tests.support.chats import chatting, save_chat_model
from tests.support.clusters import ROOT

CLIENTS = """
import json, sys
import litellm
from langchain_core.exceptions import ContextOverflowError
from langchain_openai import ChatOpenAI

def raised(call):
    try:
        call()
    except Exception as error:
        return error

url, long = sys.argv[1], [{"role": "user", "content": "a b " * 3000}]
for provider in ("openai", "hosted_vllm"):
    options = {"model": f"{provider}/tiny", "api_base": url, "api_key": "none", "temperature": 0}
    error = raised(lambda: litellm.completion(messages=long, **options))
    assert isinstance(error, litellm.ContextWindowExceededError), repr(error)

    tools = [{"type": "function", "function": {"name": "weather", "parameters": {"type": "object"}}}]
    messages = [{"role": "user", "content": "Weather?"}]
    reply = litellm.completion(messages=messages, tools=tools, **options).choices[0].message
    (call,) = reply.tool_calls
    assert (reply.reasoning_content, json.loads(call.function.arguments)) == ("Hm, rain?", {"city": "Zürich"})
    for resent in (reply, reply.model_dump()):
        history = [*messages, resent, {"role": "tool", "tool_call_id": call.id, "content": "rain"}]
        last = litellm.completion(messages=history, tools=tools, stop=["look"], **options).choices[0]
        assert (last.finish_reason, last.message.content) == ("stop", "Let me "), last

error = raised(lambda: ChatOpenAI(model="tiny", base_url=url, api_key="none").invoke(long))
assert isinstance(error, ContextOverflowError), repr(error)
"""


@pytest.mark.acceptance
@pytest.mark.skipif(not can_isolate(), reason="needs ip and the right to make a network namespace")
def test_they_raise_their_context_window_errors_and_litellm_finishes_a_tool_loop(tmp_path):
    subprocess.run([sys.executable, "-m", "venv", tmp_path / "env"], check=True)
    python = tmp_path / "env/bin/python"
    subprocess.run(
        [python, "-m", "pip", "install", "--quiet", "--no-compile", "litellm", "langchain-openai"], check=True
    )
    folder = save_chat_model(tmp_path / "model", "qwen", SCRIPTS["qwen"])
    subprocess.run([*ONLY_LOOPBACK, sys.executable, "-m", __name__, folder, python], cwd=ROOT, check=True)


if __name__ == "__main__":
    with chatting(sys.argv[1]) as cluster:
        quiet = {"LITELLM_LOCAL_MODEL_COST_MAP": "True", "LANGSMITH_TRACING": "false"}
        subprocess.run([sys.argv[2], "-c", CLIENTS, f"{cluster.http.base_url}/v1"], env=quiet, check=True)
