import random

import pytest
import tokenizers
from tokenizers import decoders, models

from orchestrator.text.detokenizer import Detokenizer
from orchestrator.text.tokenizer import Tokenizer
from tests.support.scripted_pools import ids_of, model_tokenizer

WORDS = ["<unk>", "a", "▁a", "▁", "▁▁", "é", "▁日本", "b▁c"]
BYTES = [f"<0x{byte:02X}>" for byte in range(256)]
LLAMA2_DECODER = [
    decoders.Replace("▁", " "),
    decoders.ByteFallback(),
    decoders.Fuse(),
    decoders.Strip(" ", 1, 0),
]


def pieces_of(tokenizer, ids, hidden_ids=frozenset()):
    detokenizer = Detokenizer(tokenizer, hidden_ids)
    return [*map(detokenizer.feed, ids), detokenizer.flush()]


def small_tokenizer(folder, pieces, decoder):
    vocabulary = {piece: id for id, piece in enumerate(pieces)}
    backend = tokenizers.Tokenizer(models.BPE(vocabulary, [], byte_fallback=True))
    backend.decoder = decoder
    backend.add_special_tokens(["<｜end▁of▁text｜>"])
    backend.save(str(folder / "tokenizer.json"))
    return Tokenizer(folder)


def test_any_tokens_give_what_the_library_decodes_at_once():
    tokenizer, rng = model_tokenizer(), random.Random(0)
    everything = list(range(49152))
    assert "".join(pieces_of(tokenizer, everything)) == tokenizer.decode(everything)
    for _ in range(500):
        # The low ids are single bytes, so these are full of broken characters.
        ids = [rng.randrange(rng.choice([300, 49152])) for _ in range(rng.randrange(12))]
        assert "".join(pieces_of(tokenizer, ids)) == tokenizer.decode(ids)


def test_valid_text_is_never_broken_even_around_hidden_tokens():
    tokenizer, rng = model_tokenizer(), random.Random(1)
    for _ in range(100):
        text = "".join(rng.choices("a é日🦙\n\ufffd", k=10))
        ids = ids_of(text)
        ids.insert(rng.randrange(len(ids)), 2)
        assert "".join(pieces_of(tokenizer, ids, tokenizer.special_ids)) == text


def test_a_run_of_invalid_bytes_is_not_held_back():
    tokenizer = model_tokenizer()
    stray = next(id for id in range(300) if tokenizer.token_bytes(id) == b"\x80")
    assert pieces_of(tokenizer, [stray] * 3) == ["\ufffd"] * 3 + [""]


def test_byte_fallback(tmp_path):
    tokenizer = small_tokenizer(tmp_path, WORDS + BYTES, decoders.Sequence(LLAMA2_DECODER))
    assert [tokenizer.token_bytes(id) for id in (2, 3, 4)] == [b" a", b" ", b"  "]
    llama = [len(WORDS) + byte for byte in "🦙".encode()]
    assert tokenizer.token_bytes(llama[0]) == b"\xf0"
    assert tokenizer.token_text(llama[0]) == "bytes:\\xf0"
    assert pieces_of(tokenizer, [2, *llama]) == [" a", "", "", "", "🦙", ""]
    assert tokenizer.token_bytes(10**6) == b""


@pytest.mark.parametrize("decoder", [decoders.Sequence(LLAMA2_DECODER), decoders.Metaspace(), None])
def test_other_decoders_continue_a_text_as_the_library_does(tmp_path, decoder):
    tokenizer, rng = small_tokenizer(tmp_path, WORDS, decoder), random.Random(2)
    for _ in range(100):
        ids = rng.choices(range(len(WORDS)), k=5)
        assert "a" + "".join(pieces_of(tokenizer, ids)) == tokenizer.decode([1, *ids])
