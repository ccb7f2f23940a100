"""Which of a chat's images the model sees, and what is remembered of them."""

import asyncio
import gc
import importlib.metadata
from dataclasses import replace

import pytest

from baton import InvalidRequestError, SamplingParams
from baton.chat import Image
from baton.config import IntakeConfig
from baton.errors import BatonError, ContextLengthError, OverloadedError, StartupError
from baton.models.hub import describe
from baton.router.images import reader
from baton.router.intake.intake import IntakeSetup, _settings_digest
from tests.support.image_chats import building, chat_of, file_of, intake_for, request_of, said, tiles_of
from tests.support.vision import draw_picture

PICTURES = [draw_picture(seed, 32, 32) for seed in range(23)]
BROKEN = file_of(PICTURES[0])[:-100]
ANSWER = {"role": "assistant", "content": "I see."}
TOO_MANY = "[An image was left out here, because the conversation has too many.]"
UNREADABLE = "[An image was left out here, because it could not be read.]"


@pytest.fixture
def tasks(intake):
    """Return a function that tells how many tasks the processes have had since its last call."""
    counts = [intake.images.store.num_tasks]

    def since():
        counts.append(intake.images.store.num_tasks)
        return counts[-1] - counts[-2]

    return since


def assert_same_prompt(intake, chat, other):
    ours, theirs = request_of(intake, chat), request_of(intake, other)
    assert (ours.prompt_ids, ours.image_spans) == (theirs.prompt_ids, theirs.image_spans)


def test_a_follow_up_turn_prepares_only_its_new_image_and_salts_share_nothing(intake, tasks, qwen):
    first = said("user", PICTURES[0], "What is it?")
    spans = request_of(intake, chat_of(first), cache_salt="one").image_spans
    assert tasks() == 2
    later = request_of(intake, chat_of(first, ANSWER, said("user", PICTURES[1])), cache_salt="one")
    tiles = tiles_of(later, qwen.architecture.tower)
    assert tasks() == 2
    assert later.image_spans[:1] == spans
    assert [tile.tobytes() for tile in tiles] == [each.tobytes() for each in PICTURES[:2]]
    assert request_of(intake, chat_of(first), cache_salt="other").image_spans == spans
    assert tasks() == 2
    with pytest.raises(BatonError, match="does not have"):
        asyncio.run(later.pixels.read(bytes(32)))


def test_requests_that_send_one_file_at_once_have_it_prepared_once(intake, tasks):
    chat = chat_of(said("user", Image(file_of(PICTURES[0]), "a file's bytes")))

    async def all_of_them():
        return await asyncio.gather(*(building(intake, chat, cache_salt="at once") for _ in range(8)))

    assert len({request.image_spans for request in asyncio.run(all_of_them())}) == 1
    assert tasks() == 2


def test_tokenizing_counts_an_images_tokens_and_leaves_no_trace(intake, tasks):
    chat = chat_of(said("user", draw_picture(99, 32, 32)))
    token_ids = asyncio.run(intake.tokenize(chat, None, 0))
    assert tasks() == 2
    assert request_of(intake, chat).prompt_ids == token_ids
    assert tasks() == 2
    assert asyncio.run(intake.tokenize(chat, None, 0)) == token_ids
    assert tasks() == 0


def test_the_cache_of_pixels_is_bounded_and_a_request_still_gets_all_its_own(intake, qwen, monkeypatch):
    cuts = intake.images.store.cuts
    monkeypatch.setattr(cuts, "capacity", 2 * 32 * 32 * 3)
    request = request_of(intake, chat_of(said("user", *PICTURES[:5])), cache_salt="bounded")
    assert [tile.tobytes() for tile in tiles_of(request, qwen.architecture.tower)] == [
        each.tobytes() for each in PICTURES[:5]
    ]
    assert cuts.size == cuts.capacity


def test_the_files_of_open_requests_are_bounded_and_end_with_them(intake, monkeypatch):
    gc.collect()
    assert intake.images.held_bytes == 0
    chat = chat_of(said("user", PICTURES[0]))
    request = request_of(intake, chat)
    monkeypatch.setattr(reader, "MAX_HELD_BYTES", intake.images.held_bytes + 1)
    with pytest.raises(OverloadedError):
        request_of(intake, chat)
    del request
    gc.collect()
    assert request_of(intake, chat).image_spans


def test_a_prompt_that_its_images_make_too_long_is_refused_before_any_is_decoded(intake, tasks):
    chat = chat_of(said("user", *(draw_picture(seed, 64, 64) for seed in range(16))))
    with pytest.raises(ContextLengthError, match="more than 1024 tokens"):
        request_of(intake, chat, cache_salt="too long")
    assert tasks() == 16


def test_an_agents_history_that_fills_the_context_gets_the_error_on_which_it_compacts(intake):
    turns = [turn for seed in range(15) for turn in (ANSWER, said("tool", draw_picture(seed, 64, 64)))]
    history = chat_of(said("user", "Play."), *turns, stands_in=True)
    with pytest.raises(ContextLengthError):
        request_of(intake, history)
    assert len(asyncio.run(intake.tokenize(history, None, 0))) > 1000
    assert len(request_of(intake, chat_of(said("user", "Play."), *turns[-4:], stands_in=True)).image_spans) == 2


def test_an_image_that_is_longer_than_the_context_is_refused_by_name_and_ends_no_conversation(intake, monkeypatch):
    monkeypatch.setattr(intake.images, "_info", replace(intake.info, max_model_len=64))
    photo = said("user", "a", draw_picture(0, 64, 64))
    with pytest.raises(InvalidRequestError, match=r"^messages\[0\].content\[1\] takes 64 tokens"):
        request_of(intake, chat_of(photo, stands_in=True))
    assert len(asyncio.run(intake.tokenize(chat_of(photo), None, 0))) > 64
    later = chat_of(photo, said("user", "b"), stands_in=True)
    assert_same_prompt(intake, later, chat_of(said("user", "a", UNREADABLE), said("user", "b")))
    assert asyncio.run(intake.tokenize(later, None, 0)) == request_of(intake, later).prompt_ids


def test_a_completion_is_refused_with_an_images_tokens_but_not_with_single_ones(intake, qwen):
    def completion(prompt):
        return asyncio.run(intake.build([prompt], SamplingParams(), streaming=False))[0]

    token_ids = asyncio.run(intake.tokenize(chat_of(said("user", PICTURES[0])), None, 0))
    image_id = qwen.architecture.tower.token_id
    with pytest.raises(InvalidRequestError, match=f"an image's tokens from token {token_ids.index(image_id)} on"):
        completion(token_ids)
    with pytest.raises(InvalidRequestError, match="send a chat"):
        completion(asyncio.run(intake.detokenize(token_ids)))
    assert completion([image_id, 40, image_id]).prompt_ids == [image_id, 40, image_id]


def test_too_many_images_are_refused_unread_or_the_oldest_become_text(intake, tasks, monkeypatch):
    with pytest.raises(InvalidRequestError, match="it has 23, and --limit-mm-per-prompt allows 20"):
        request_of(intake, chat_of(said("user", *PICTURES)))
    assert tasks() == 0
    turns = [said("user", "a", *PICTURES[:4]), ANSWER, said("user", *PICTURES[4:])]
    expected = [said("user", "a", *[TOO_MANY] * 3, PICTURES[3]), *turns[1:]]
    assert_same_prompt(intake, chat_of(*turns, stands_in=True), chat_of(*expected))

    monkeypatch.setattr(reader, "MAX_REQUEST_PIXELS", 2 * 2 * 32 * 32)  # an image and its tile count
    turn = said("user", *PICTURES[:3])
    assert_same_prompt(intake, chat_of(turn, stands_in=True), chat_of(said("user", TOO_MANY, *PICTURES[1:3])))
    with pytest.raises(InvalidRequestError, match="4,096 pixels in all"):
        request_of(intake, chat_of(turn))


@pytest.mark.parametrize("bad", [BROKEN, b"no image", ["http://localhost/a.png"]], ids=["cut", "text", "url"])
def test_a_bad_image_is_refused_by_name_unless_it_is_an_agents_old_one(intake, tasks, bad):
    old = said("user", "a", bad)
    new = said("user", PICTURES[0])
    result = said("tool", bad)
    rules = {"role": "system", "content": "Be brief."}
    for chat, name in (
        (chat_of(old, ANSWER, new), r"messages\[0\].content\[1\]"),
        (chat_of(new, ANSWER, old, rules, stands_in=True), r"messages\[2\].content\[1\]"),
        (chat_of(new, ANSWER, result, said("tool", "b"), stands_in=True), r"messages\[2\].content\[0\]"),
    ):
        with pytest.raises(InvalidRequestError, match=f"^{name} is "):
            request_of(intake, chat)
    tasks()
    for later in [ANSWER, new], [new]:
        expected = chat_of(said("user", "a", UNREADABLE), *later)
        assert_same_prompt(intake, chat_of(old, *later, stands_in=True), expected)
    expected = chat_of(new, ANSWER, said("tool", UNREADABLE), new)  # the user goes on after the result was refused
    assert_same_prompt(intake, chat_of(new, ANSWER, result, new, stands_in=True), expected)
    assert tasks() == 0  # a refusal is remembered too


def test_a_model_without_a_tower_refuses_images_or_reads_a_line_for_each(qwen):
    turn = said("user", "a", PICTURES[0], BROKEN, "b")
    line = "[An image was left out here, because the model reads only text.]"
    only_text = describe(qwen.name, takes_images=False)
    for model, options, reason in (
        (only_text, {}, ", because --language-model-only is set"),
        (replace(only_text, why_no_images=None), {}, ""),
        (qwen, {"limit_mm_per_prompt": {"image": {"count": 0}}}, ", because --limit-mm-per-prompt allows none"),
    ):
        with intake_for(model, **options) as intake:
            assert not intake.info.takes_images and not intake.images
            with pytest.raises(InvalidRequestError, match=rf"content\[1\] .* takes no images{reason}: send text"):
                request_of(intake, chat_of(turn))
            expected = chat_of({"role": "user", "content": f"a\n{line}\n{line}\nb"})
            assert_same_prompt(intake, chat_of(turn, stands_in=True), expected)


def test_the_image_settings_are_shown_and_count_in_the_digest(qwen, intake, monkeypatch):
    assert intake.info.takes_images
    setups = [
        IntakeSetup.read(IntakeConfig(**options), qwen)
        for options in ({}, {"limit_mm_per_prompt": {"image": 1}}, {"mm_processor_kwargs": {"max_pixels": 1024}})
    ]
    digests = {_settings_digest(setup, qwen) for setup in setups}
    monkeypatch.setattr(importlib.metadata, "version", {"pillow": "1.0"}.get)
    assert len(digests | {_settings_digest(setups[0], qwen)}) == 4
    config = IntakeConfig(allowed_media_domains="images.example")
    assert "  images: up to 500 in a request, as data URLs and URLs on images.example" in (
        IntakeSetup.read(config, qwen).describe()
    )
    assert "  --allowed-media-domains has no effect, because the model takes no images" in (
        IntakeSetup.read(config, describe(qwen.name, takes_images=False)).describe()
    )
    for limits in {"image": -1}, {"image": "2"}, {"images": 2}, {"video": 1}, 3:
        with pytest.raises(StartupError, match="--limit-mm-per-prompt"):
            IntakeConfig(limit_mm_per_prompt=limits)
