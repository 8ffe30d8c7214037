import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from transformers import LlamaTokenizer

from doraserve.engine.text import Detokenizer, StopStrings
from doraserve.model.tokenizer import Vocabulary
from tests import models

BYTES = Vocabulary(models.tiny_tokenizer().backend_tokenizer)
PIECES = ["<unk>", "<s>", "</s>", *(f"<0x{byte:02X}>" for byte in range(256)), "▁", "a", "▁a"]
SENTENCEPIECE = Vocabulary(
    LlamaTokenizer({piece: i for i, piece in enumerate(PIECES)}, [("▁", "a")]).backend_tokenizer
)


def streamed(vocabulary, tokens, context=()):
    detokenizer = Detokenizer(vocabulary, context)
    return "".join(map(detokenizer.push, tokens)) + detokenizer.flush()


@settings(max_examples=300)
@given(st.lists(st.integers(0, models.VOCAB - 1), max_size=30))
def test_any_tokens_stream_to_their_whole_text(tokens):
    assert streamed(BYTES, tokens) == BYTES.backend.decode(tokens, skip_special_tokens=True)


@pytest.mark.parametrize("vocabulary", [BYTES, SENTENCEPIECE])
@given(st.text("a é日🙂", min_size=1), st.text("a é日🙂"))
def test_a_continuation_keeps_its_spaces_and_characters(vocabulary, prompt, continuation):
    context = vocabulary.encode("a" + prompt, True)
    whole = vocabulary.encode("a" + prompt + continuation, True)
    if whole[: len(context)] == context:
        assert streamed(vocabulary, whole[len(context) :], context) == continuation


@pytest.mark.parametrize("vocabulary", [BYTES, SENTENCEPIECE])
def test_spellings_join_to_the_text(vocabulary):
    tokens = vocabulary.encode("a é日 a", False)
    assert b"".join(map(vocabulary.spelling, tokens)).decode().strip() == "a é日 a"


@settings(max_examples=300)
@given(
    st.lists(st.text("abc", max_size=3)),
    st.lists(st.text("abc", min_size=1, max_size=4), max_size=3),
)
def test_stop_strings_cut_where_the_whole_text_would(pieces, stops):
    scanner, given_out, seen = StopStrings(stops), "", ""
    for piece in pieces:
        given_out, seen = given_out + scanner.push(piece), seen + piece
        if starts := [seen.index(stop) for stop in stops if stop in seen]:
            assert (scanner.found, given_out) == (True, seen[: min(starts)])
            return
        assert not scanner.found
    assert given_out + scanner.flush() == seen
