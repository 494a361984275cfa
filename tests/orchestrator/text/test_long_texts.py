import asyncio
import inspect
import random

import pytest
import tokenizers
from tokenizers import AddedToken, Regex, normalizers, pre_tokenizers, processors

from orchestrator.text import long_texts
from orchestrator.text.tokenizer import Tokenizer
from tests.support.scripted_pools import model_folder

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
    monkeypatch.setattr(long_texts, "_PART_CHARS", 7)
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


def test_a_long_text_reaches_the_library_in_parts():
    backend, sizes = tokenizers.Tokenizer.from_file(str(model_folder() / "tokenizer.json")), []

    def encode(text):
        sizes.append(len(text))
        return backend.encode(text).ids

    text = inspect.getsource(random) * 3
    assert long_texts.in_parts(encode, backend)(text) == backend.encode(text).ids
    assert max(sizes) < 20_000 < len(text)
