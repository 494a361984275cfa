import asyncio
import random

import pytest
import tokenizers
from tokenizers import AddedToken, Regex, normalizers, pre_tokenizers, processors

from orchestrator.text import word_cache
from orchestrator.text.tokenizer import Tokenizer
from tests.support.scripted_pools import model_folder, model_tokenizer

PARTS = [
    *(" ", " ", " ", " ", "  ", "\n", "\t", "\u00a0", ".", ",", "'s", "'", "(", "-", "12345"),
    *("the", "The", "e", "qzx", "é", "\u0301", "日本", "🦙", "a" * 50, "<|im_end|>", "<|im", "<x>"),
]
# Words take the mark before them, and numbers come in threes.
OTHER_WORDS = r"[^\n\p{L}\p{N}]?\p{L}+|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+\n*|\s*\n+|\s+(?!\S)|\s+"


def other_words_and_a_frame(backend):
    backend.normalizer = normalizers.NFC()
    bytes_only = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    split = pre_tokenizers.Split(Regex(OTHER_WORDS), "isolated")
    backend.pre_tokenizer = pre_tokenizers.Sequence([split, bytes_only])
    backend.post_processor = processors.TemplateProcessing(
        "B $A E", special_tokens=[("B", 1), ("E", 2)]
    )
    backend.add_tokens(["  ", "<x>"])


CHANGES = {
    "none": lambda backend: None,
    "other words": other_words_and_a_frame,
    "a token that takes spaces": lambda b: b.add_tokens([AddedToken("qzx", rstrip=True)]),
    "a token across words": lambda backend: backend.add_tokens(["the e"]),
    "a token that stands alone": lambda b: b.add_tokens([AddedToken(" the", single_word=True)]),
    "a phrase replaced": lambda b: setattr(b, "normalizer", normalizers.Replace("e e", "x")),
    "trimmed text": lambda backend: setattr(backend, "normalizer", normalizers.Strip()),
}


@pytest.mark.parametrize("change", CHANGES)
def test_any_text_gets_the_ids_that_the_library_gives(change, tmp_path, monkeypatch):
    for name, small in (("_MOST_IDS", 2000), ("SHORT_CHARS", 60), ("_PART_CHARS", 7)):
        monkeypatch.setattr(word_cache, name, small)
    backend = tokenizers.Tokenizer.from_file(str(model_folder() / "tokenizer.json"))
    CHANGES[change](backend)
    backend.save(str(tmp_path / "tokenizer.json"))
    tokenizer, rng = Tokenizer(tmp_path), random.Random(0)

    async def compare():
        for _ in range(1000):
            text, special = "".join(rng.choices(PARTS, k=rng.randrange(30))), rng.random() < 0.5
            expected = backend.encode(text, add_special_tokens=special).ids
            assert await tokenizer.encode(text, special) == expected, text

    asyncio.run(compare())


@pytest.fixture
def spied():
    """A cached `encode`, and the texts that reach the library."""
    backend, asked = tokenizers.Tokenizer.from_file(str(model_folder() / "tokenizer.json")), []
    backend.normalizer = normalizers.NFC()

    def encode(text):
        asked.append(text)
        return backend.encode(text).ids

    return word_cache.with_word_cache(encode, model_tokenizer().token_bytes, backend), asked


def test_known_words_do_not_reach_the_library(spied):
    cached, asked = spied
    cached("Say one two, three")
    asked.clear()
    cached("Say three two, one four five")
    assert asked == [" four five"]


def test_a_text_that_normalizing_changes_does_not_cost_a_call_for_each_word(spied):
    cached, asked = spied
    asked.clear()
    cached("Two cafe\u0301s" + " and so on" * 100)
    assert len(asked) == 2


def test_words_of_many_tokens_fill_the_cache_sooner(spied, monkeypatch):
    cached, asked = spied
    monkeypatch.setattr(word_cache, "_MOST_IDS", 200)
    cached("Say one " + "🦙" * 40 + "a " + "🦙" * 40)
    cached("Say one")
    assert asked[-1] == " one"
