"""The real Codex CLI, with the config of docs/agents.md. It and the cluster get a network that has only loopback."""

import json
import os
import re
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path

import pytest
from PIL import Image

from baton.chat import NamedTool
from baton.errors import OverloadedError, UnavailableError
from baton.models.hub import describe
from baton.params import GuidedDecoding
from baton.router.http import sending
from baton.router.http.dialects.responses.reply import ResponseRenderer
from tests.integration.cluster.test_serve import ONLY_LOOPBACK, can_isolate
from tests.support.chats import TEMPLATES, chatting, save_chat_model, tool
from tests.support.clusters import ROOT, run, wait_for
from tests.support.queues import paused
from tests.support.vision import REAL_VISION_MODEL, draw_circle

DOCUMENTED_MODEL = "ibm-granite/granite-3.1-1b-a400m-instruct"
WINDOW = 32768
IDLE_TIMEOUT_S = 3  # Codex gives up on a stream that has no event for so long
ASK_COLOUR = "What colour is the circle in the image?"
VIEW = f"View shot.png. {ASK_COLOUR}"
SENTENCE = "The circle in the image is {}."
PATCH = "*** Begin Patch\n*** Update File: notes.txt\n@@\n-teh quick fox\n+the quick fox\n*** End Patch\n"


def call(name, **arguments):
    """Give the tokens of a call, which are cut inside its arguments."""
    text = json.dumps({"name": name, "arguments": arguments})
    return [f"<tool_call>\n{text[:-9]}", f"{text[-9:]}\n</tool_call>"]


# The model replies by what the last message says, so each step shows that the one before it reached the model.
REPLIES = {
    "Mend the typo.": call("exec_command", cmd="cat notes.txt"),
    "teh quick fox": call("apply_patch", input=PATCH),
    "M notes.txt": call("view_image", path="shot.png"),
    "An image was left out": ["The typo ", "is gone."],
    "Anything else?": ["Nothing ", "more."],
}


def save_coding_model(folder):
    script = [token for at, reply in enumerate(REPLIES.values()) for token in (f"<cue{at}>", *reply, "<eot>")]
    save_chat_model(folder, "qwen", script, hidden_size=96, vocab_size=420, max_position_embeddings=WINDOW)
    cues = "el".join(
        f"if {json.dumps(said)} in messages[-1].content %}}<cue{at}>{{% " for at, said in enumerate(REPLIES)
    )
    (folder / "chat_template.jinja").write_text(f"{TEMPLATES['qwen']}{{% {cues}endif %}}")
    return str(folder)


def save_config(home, cluster):
    """Save the documented files, with this cluster's model, window and port."""
    (card,) = cluster.http.get("/v1/models").json()["data"]
    page = (ROOT / "docs/agents.md").read_text().replace(DOCUMENTED_MODEL, card["id"])
    page = page.replace("131072", str(card["max_model_len"])).replace(":8000", f":{cluster.http.base_url.port}")
    blocks = dict(re.findall(r"```(toml|json)\n(.*?)```", page, re.DOTALL))
    (home / "config.toml").write_text(f"{blocks['toml']}stream_idle_timeout_ms = {IDLE_TIMEOUT_S * 1000}\n")
    (home / "baton-models.json").write_text(blocks["json"])


def codex(folder, *arguments):
    """Run one turn, and give its events."""
    home = str(folder / "home")
    finished = subprocess.run(
        ["codex", "exec", "--json", "--strict-config", "--skip-git-repo-check", "-s", "workspace-write", *arguments],
        cwd=folder / "project",
        env={"PATH": os.environ["PATH"], "HOME": home, "CODEX_HOME": home, "BATON_API_KEY": "none"},
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        timeout=300,
        check=False,
    )
    assert finished.returncode == 0, finished.stdout
    return [json.loads(line) for line in finished.stdout.splitlines()]


def items(events, kind):
    done = (event["item"] for event in events if event["type"] == "item.completed")
    return [item for item in done if item["type"] == kind]


def mend_a_typo(folder):
    notes = folder / "project/notes.txt"
    notes.write_text("teh quick fox\n")
    Image.new("RGB", (8, 8)).save(folder / "project/shot.png")
    events = codex(folder, "Mend the typo.", "-i", "shot.png")
    assert [item["aggregated_output"] for item in items(events, "command_execution")] == ["teh quick fox\n"], events
    assert [item["status"] for item in items(events, "file_change")] == ["completed"], events
    assert notes.read_text() == "the quick fox\n"
    assert [item["text"] for item in items(events, "agent_message")] == ["The typo is gone."], events
    assert events[-1]["usage"]["cached_input_tokens"] > events[-1]["usage"]["input_tokens"] / 2
    (session,) = (folder / "home/sessions").rglob("*.jsonl")
    assert f'"model_context_window":{WINDOW * 95 // 100}' in session.read_text()  # Codex keeps a twentieth free


def go_on_after_a_wait_and_two_refusals(folder, cluster):
    pings = []
    ping = ResponseRenderer.ping
    ResponseRenderer.ping = lambda renderer: pings.append(renderer) or ping(renderer)

    async def refuse(error):
        for reply in cluster.router._replies:
            reply.close(error)

    with ThreadPoolExecutor() as pool:
        with paused(cluster):
            turn = pool.submit(codex, folder, "resume", "--last", "Anything else?")
            wait_for(lambda: len(pings) > 2 * IDLE_TIMEOUT_S / sending.PING_INTERVAL_S)
            assert len(set(pings)) == 1  # Codex has not given up on its first stream
            run(refuse(OverloadedError("the queue is full")))
            wait_for(lambda: len(set(pings)) == 2)
            run(refuse(UnavailableError("no worker came up")))
            wait_for(lambda: len(set(pings)) == 3)
        assert [item["text"] for item in items(turn.result(), "agent_message")] == ["Nothing more."]


def steer(cluster):
    """SmolVLM never learned to call tools. So it is made to call `view_image`, or else to name a colour."""
    build_chat = cluster.router.intake.build_chat

    def steered(chat, params, *more):
        assert "view_image" in [each["function"]["name"] for each in chat.tools]
        if chat.messages[-1]["content"] == VIEW:
            tools = [tool("view_image", strict=True, path={"enum": ["shot.png"]})]
            chat = replace(chat, tools=tools, tool_choice=NamedTool("view_image"))
        else:
            chat = replace(chat, tools=(), tool_choice="none")
            answers = [f" {SENTENCE.format(colour)}" for colour in ("red", "green", "blue", "yellow", "black")]
            params = replace(params, guided_decoding=GuidedDecoding(choice=answers))
        return build_chat(chat, replace(params, temperature=0, max_tokens=48), *more)

    cluster.router.intake.build_chat = steered


def code(folder):
    with chatting(save_coding_model(folder / "model"), context=0, kv_blocks=WINDOW // 16 + 64) as cluster:
        save_config(folder / "home", cluster)
        mend_a_typo(folder)
        go_on_after_a_wait_and_two_refusals(folder, cluster)


def see(folder):
    def answer(colour, *arguments):
        draw_circle(colour).save(folder / "project/shot.png")
        (message,) = items(codex(folder, *arguments), "agent_message")
        return message["text"].strip()

    one_tile = {"mm_processor_kwargs": {"do_image_splitting": False}}
    with chatting(REAL_VISION_MODEL, context=0, intake=one_tile) as cluster:
        save_config(folder / "home", cluster)
        steer(cluster)
        assert answer("green", ASK_COLOUR, "-i", "shot.png") == SENTENCE.format("green")
        for colour in "red", "blue":  # the two conversations differ only in the pixels that Codex reads
            assert answer(colour, VIEW) == SENTENCE.format(colour)


@pytest.mark.acceptance
@pytest.mark.skipif(not shutil.which("codex"), reason="needs the Codex CLI")
@pytest.mark.skipif(not can_isolate(), reason="needs ip and the right to make a network namespace")
class TestCodex:
    def test_it_finishes_a_tool_loop_applies_a_patch_and_goes_on_after_images_and_refusals(self, tmp_path):
        subprocess.run([*ONLY_LOOPBACK, sys.executable, "-m", __name__, "code", tmp_path], cwd=ROOT, check=True)

    def test_a_real_model_sees_the_image_of_a_prompt_and_that_of_view_image(self, tmp_path):
        describe(REAL_VISION_MODEL)  # the namespace cannot download it
        command = [*ONLY_LOOPBACK, sys.executable, "-m", __name__, "see", tmp_path]
        subprocess.run(command, cwd=ROOT, env=os.environ | {"HF_HUB_OFFLINE": "1"}, check=True)


if __name__ == "__main__":
    scratch = Path(sys.argv[2])
    for name in "home", "project":
        (scratch / name).mkdir()
    sending.PING_INTERVAL_S = 0.5
    {"code": code, "see": see}[sys.argv[1]](scratch)
