"""The preparing process: its limits, its life, and how requests share it."""

import asyncio
import os
import pickle
import resource
import signal
import subprocess
import sys
from pathlib import Path

import PIL.Image
import psutil
import pytest

from baton import InvalidRequestError
from baton.concurrency import until
from baton.config import IntakeConfig
from baton.images.messages import MAX_PROCESS_BYTES
from baton.router.images import process, store
from baton.router.intake.intake import IntakeSetup
from tests.support.image_chats import building, chat_of, file_of, intake_for, request_of, said
from tests.support.image_files import GREY, bombs, png
from tests.support.vision import draw_picture

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="it reads /proc")


def shown(intake, *pictures, salt):
    return request_of(intake, chat_of(said("user", *pictures)), cache_salt=salt)


def peak_bytes(pid):
    return 1024 * int(Path(f"/proc/{pid}/status").read_text().partition("VmHWM:")[2].split()[0])


def has_ended(pid):
    try:
        return psutil.Process(pid).status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


@pytest.mark.parametrize("kind", bombs())
def test_a_small_file_that_claims_a_billion_pixels_is_refused_from_its_header(intake, kind):
    file = bombs()[kind]
    assert len(file) < 2000
    shown(intake, draw_picture(0), salt=kind)
    tiles = intake.images.store
    pid = tiles.ordinary.pid
    before = tiles.num_tasks
    with pytest.raises(InvalidRequestError, match=r"^messages\[0\].content\[0\] has more than 250,000,000 pixels"):
        shown(intake, file, salt=kind)
    assert (tiles.num_tasks, tiles.ordinary.pid) == (before + 1, pid)
    assert resource.prlimit(pid, resource.RLIMIT_AS) == (MAX_PROCESS_BYTES, MAX_PROCESS_BYTES)
    assert peak_bytes(pid) < 200 * 2**20  # it would take a byte for each pixel at least
    assert "libtorch" not in Path(f"/proc/{pid}/maps").read_text()


def test_a_side_that_is_too_long_is_refused(intake):
    with pytest.raises(InvalidRequestError, match="a side of more than 65,535"):
        shown(intake, png((70_000, 1), 1, GREY, [bytes(8750)]), salt="long")


@pytest.mark.acceptance
def test_a_photo_of_200_megapixels_is_served_by_a_process_of_its_own(qwen):
    exif = PIL.Image.Exif()
    exif[0x0112] = 6
    photo = file_of(PIL.Image.new("L", (16_320, 12_240), 90), "JPEG", exif=exif)
    with intake_for(qwen) as intake:
        (span,) = shown(intake, photo, salt="large").image_spans
        assert span.num_rows > span.num_columns
        assert peak_bytes(intake.images.store.ordinary.pid) < 200 * 2**20
        assert peak_bytes(intake.images.store.large.pid) < 2 * 2**30


@pytest.mark.acceptance
def test_an_image_that_needs_more_memory_than_the_cap_is_refused(qwen):
    with intake_for(qwen) as intake:
        shown(intake, draw_picture(0), salt="cap")
        pid = intake.images.store.ordinary.pid
        cap = psutil.Process(pid).memory_info().vms + 2**26
        resource.prlimit(pid, resource.RLIMIT_AS, (cap, cap))
        with pytest.raises(InvalidRequestError, match="needs more than"):
            shown(intake, png((7000, 7000), 1, GREY, [bytes(875)] * 7000), salt="cap")
        assert shown(intake, draw_picture(1), salt="cap").image_spans
        assert intake.images.store.ordinary.pid == pid


def fail_in_place_of_answers(ordinary, monkeypatch, faults):
    """Have the process get one of these signals in place of each of its next answers to a task."""
    receive = process.receive

    def receive_with_faults(connection):
        message = receive(connection)
        if faults and message[0] and message[0].get("result"):
            monkeypatch.setattr(ordinary, "timeout_s", 30)
            os.kill(ordinary.pid, faults.pop())
            return receive(connection)
        return message

    monkeypatch.setattr(process, "receive", receive_with_faults)


def test_a_process_that_is_killed_over_an_agents_old_image_changes_no_prompt(intake, monkeypatch):
    chat = chat_of(said("user", draw_picture(0)), said("user", "And now?"), stands_in=True)
    expected = request_of(intake, chat, cache_salt="not killed")
    pid = intake.images.store.ordinary.pid
    fail_in_place_of_answers(intake.images.store.ordinary, monkeypatch, [signal.SIGKILL])
    request = request_of(intake, chat, cache_salt="killed")
    assert (request.prompt_ids, request.image_spans) == (expected.prompt_ids, expected.image_spans)
    assert not psutil.pid_exists(pid)


@pytest.mark.acceptance
@pytest.mark.parametrize(
    ("faults", "problem"), [([signal.SIGSEGV] * 2, "crashed its decoder"), ([signal.SIGSTOP], "took more than")]
)
def test_two_crashes_or_a_hang_cost_only_their_image(intake, monkeypatch, faults, problem):
    shown(intake, draw_picture(0), salt=problem)
    ordinary = intake.images.store.ordinary
    pid = ordinary.pid
    if signal.SIGSTOP in faults:
        monkeypatch.setattr(ordinary, "timeout_s", 3)
    fail_in_place_of_answers(ordinary, monkeypatch, list(faults))

    async def two_requests():
        chats = [chat_of(said("user", draw_picture(seed, 16, 16))) for seed in (1, 2)]
        return await asyncio.gather(
            *(building(intake, each, cache_salt=problem) for each in chats), return_exceptions=True
        )

    refusal, served = asyncio.run(two_requests())
    assert isinstance(refusal, InvalidRequestError)
    assert str(refusal).startswith(f"messages[0].content[0] {problem}")
    assert served.image_spans
    assert not psutil.pid_exists(pid)
    assert shown(intake, draw_picture(1, 16, 16), salt=problem).image_spans  # the image is not blamed for good


def test_a_process_that_died_while_idle_costs_nothing(intake):
    shown(intake, draw_picture(0), salt="idle")
    pid = intake.images.store.ordinary.pid
    os.kill(pid, signal.SIGKILL)
    assert shown(intake, draw_picture(1), salt="idle").image_spans
    assert intake.images.store.ordinary.pid != pid


def test_a_request_with_many_images_takes_turns_with_the_others(intake):
    finished = []

    async def build(name, seeds):
        await building(intake, chat_of(said("user", *(draw_picture(seed, 16, 16) for seed in seeds))), cache_salt=name)
        finished.append((name, intake.images.store.num_tasks))

    async def both():
        await asyncio.gather(build("many", range(20)), build("one", [0]))

    before = intake.images.store.num_tasks
    asyncio.run(both())
    assert [name for name, _ in finished] == ["one", "many"]
    assert finished[1][1] == before + 42


def test_a_cancelled_request_leaves_the_process_in_step(intake):
    async def cancel_one():
        before = intake.images.store.num_tasks
        chat = chat_of(said("user", *(draw_picture(seed) for seed in range(10))))
        task = asyncio.create_task(building(intake, chat, cache_salt="cancelled"))
        while intake.images.store.num_tasks == before:
            await asyncio.sleep(0)
        task.cancel()

    expected = shown(intake, draw_picture(0, 16, 24), salt="before").image_spans
    asyncio.run(cancel_one())
    assert shown(intake, draw_picture(0, 16, 24), salt="after").image_spans == expected


@pytest.mark.acceptance
def test_ordinary_images_do_not_wait_for_a_large_one(qwen, monkeypatch):
    monkeypatch.setattr(store, "_LARGE_PIXELS", 50_000)

    async def both(intake):
        os.kill(intake.images.store.large.pid, signal.SIGSTOP)
        large = asyncio.create_task(building(intake, chat_of(said("user", draw_picture(1, 300, 300)))))
        for seed in range(3):
            await building(intake, chat_of(said("user", draw_picture(seed))))
        assert not large.done()
        os.kill(intake.images.store.large.pid, signal.SIGCONT)
        await large

    with intake_for(qwen) as intake:
        shown(intake, draw_picture(0, 300, 300), salt="first")
        asyncio.run(both(intake))
        pids = intake.images.store.ordinary.pid, intake.images.store.large.pid
    assert not any(map(psutil.pid_exists, pids))


_ROUTER = """
import pickle, sys, time
from baton.router.intake.intake import Intake
intake = Intake(*pickle.load(sys.stdin.buffer), 1000)
while not intake.images.store.ordinary.pid:
    time.sleep(0.01)
print(intake.images.store.ordinary.pid, *{"torch", "transformers", "PIL"} & sys.modules.keys(), flush=True)
time.sleep(600)
"""


def test_the_process_starts_ahead_of_any_request_and_dies_with_its_light_router(qwen):
    with subprocess.Popen([sys.executable, "-c", _ROUTER], stdin=subprocess.PIPE, stdout=subprocess.PIPE) as router:
        try:
            pickle.dump((IntakeSetup.read(IntakeConfig(), qwen), qwen), router.stdin)
            router.stdin.close()
            pid, *heavy_modules = router.stdout.readline().split()
        finally:
            router.kill()
    assert not heavy_modules
    assert asyncio.run(until(lambda: has_ended(int(pid)), 60))
