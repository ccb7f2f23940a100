import random

import pytest
import tokenizers

from baton.models.tokenizer import Tokenizer
from baton.requests.choices import TextStream
from tests.support.models import VOCAB_SIZE, byte_level_tokenizer


@pytest.fixture(scope="module")
def library():
    return byte_level_tokenizer()


@pytest.fixture(scope="module")
def tokenizer(library):
    return Tokenizer(library.to_str())


def pieces(stream, token_ids):
    sent = []
    for count, token_id in enumerate(token_ids, 1):
        stop = stream.push(token_id)
        sent.append(stream.take(final=stop is not None or count == len(token_ids)))
        if stop is not None:
            break
    return sent


def letters(tokenizer, text):
    return [token_id for char in text for token_id in tokenizer.encode(char)]


@pytest.mark.parametrize("skip_special", [True, False])
def test_any_ids_stream_to_what_the_library_decodes(library, tokenizer, skip_special):
    rng = random.Random(0)
    for _ in range(500):
        token_ids = [rng.randrange(VOCAB_SIZE) for _ in range(rng.randrange(1, 20))]
        streamed = "".join(pieces(TextStream(tokenizer, skip_special=skip_special), token_ids))
        assert streamed == library.decode(token_ids, skip_special_tokens=skip_special)


def test_only_half_characters_are_held_back(tokenizer):
    assert pieces(TextStream(tokenizer), letters(tokenizer, "a😀b")) == ["a", "", "", "", "😀", "b"]


def test_a_possible_start_of_a_stop_string_is_held_until_it_is_ruled_out(tokenizer):
    assert pieces(TextStream(tokenizer, ["abc"]), letters(tokenizer, "xababx")) == ["x", "", "", "ab", "", "abx"]


def test_held_text_is_sent_at_the_end(tokenizer):
    assert pieces(TextStream(tokenizer, ["abc"]), letters(tokenizer, "xab")) == ["x", "", "ab"]


@pytest.mark.parametrize("include", [False, True])
def test_text_is_cut_where_a_search_of_the_whole_finds_the_stop(tokenizer, include):
    rng = random.Random(1)
    text = "the quick brown fox é😀 jumps over the other forest"
    for _ in range(200):
        start = rng.randrange(len(text))
        stop = text[start : start + rng.randrange(1, 9)]
        streamed = "".join(pieces(TextStream(tokenizer, [stop], include), tokenizer.encode(text)))
        assert streamed == text[: text.index(stop)] + stop * include


def test_a_sentencepiece_token_keeps_its_leading_space_and_its_bytes():
    vocab = {"▁Hello": 0, "▁world": 1, "<0xC3>": 2, "<0xA9>": 3}
    library = tokenizers.Tokenizer(tokenizers.models.BPE(vocab, [], byte_fallback=True))
    decoders = tokenizers.decoders
    library.decoder = decoders.Sequence(
        [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse(), decoders.Strip(" ", 1, 0)]
    )
    assert pieces(TextStream(Tokenizer(library.to_str())), [0, 2, 3, 1]) == [" Hello", "", "é", " world"]
    library.decoder = decoders.Metaspace()
    assert pieces(TextStream(Tokenizer(library.to_str())), [0, 1]) == [" Hello", " world"]


@pytest.mark.parametrize(("text", "starts"), [("12", [0, 0, 1]), ("1 2", [0, 0, 1, 2])])
def test_the_space_that_sentencepiece_adds_takes_no_room(text, starts):
    library = tokenizers.Tokenizer(tokenizers.models.BPE({"▁": 0, "1": 1, "2": 2}, []))
    library.pre_tokenizer = tokenizers.pre_tokenizers.Metaspace()
    library.decoder = tokenizers.decoders.Metaspace()
    assert Tokenizer(library.to_str()).starts(text, True) == starts
