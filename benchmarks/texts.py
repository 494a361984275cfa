"""Real text for prompts, from Python's library and our dependencies, which any checkout has."""

import argparse
import inspect
import random
import textwrap
from importlib import metadata
from pydoc_data.topics import topics

_PACKAGES = ("huggingface_hub", "rich", "tokenizers", "transformers", "typer")
TEXTS = {
    "prose": "".join(topics.values()),  # the language reference
    "Markdown": "".join(metadata.metadata(name).get_payload() for name in _PACKAGES),  # READMEs
    "code": "".join(map(inspect.getsource, (argparse, inspect, random, textwrap))),
}


def excerpt(seed: int, chars: int) -> str:
    """Seeds take turns among the kinds of text, and each starts at a place of its own."""
    kind = list(TEXTS)[seed % len(TEXTS)]
    return text_of(kind, chars, random.Random(seed).randrange(len(TEXTS[kind])))


def text_of(kind: str, chars: int, start: int = 0) -> str:
    """The text begins again where it runs out."""
    text = TEXTS[kind]
    piece = text[start : start + chars]
    return piece if len(piece) == chars else (piece + text * (1 + chars // len(text)))[:chars]
