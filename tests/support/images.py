"""Images, and a tiny random Idefics3 with transformers' answers for it."""

import base64
import functools
import io
import json

import numpy as np
import torch
import transformers
from PIL import Image
from tokenizers import Tokenizer
from transformers.models.idefics3.image_processing_pil_idefics3 import Idefics3ImageProcessorPil

from tests.support.tiny_models import BASE_CONFIG, VOCAB_SIZE, make_tiny_model

REAL_VISION_MODEL = "HuggingFaceTB/SmolVLM-256M-Instruct"
EDGE, TILE_TOKENS = 40, 25  # so that tiles straddle both pages and chunks
IMAGE_TOKEN_ID = VOCAB_SIZE
MARKERS = ["<image>", "<fake_token_around_image>", "<global-img>", "<end_of_utterance>"]
MARKERS += [f"<row_{row}_col_{column}>" for row in (1, 2, 3) for column in (1, 2, 3)]
CHAT_TEMPLATE = (
    "{% for message in messages %}{% for part in message.content %}"
    "{{ '<image>' if part.type == 'image' else part.text }}{% endfor %}{% endfor %}"
)


def noise(width, height, seed=0):
    values = np.random.default_rng(seed).integers(0, 256, (height, width, 3), np.uint8)
    return Image.fromarray(values)


def encoded(image, format="PNG", **options):
    file = io.BytesIO()
    image.save(file, format, **options)
    return file.getvalue()


def data_url(image):
    content = image if isinstance(image, bytes) else encoded(image)
    return "data:image/png;base64," + base64.b64encode(content).decode()


def make_tiny_idefics3(folder, **overrides):
    make_tiny_model("llama", folder)
    tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
    tokenizer.add_special_tokens(MARKERS)
    tokenizer.save(str(folder / "tokenizer.json"))
    (folder / "chat_template.jinja").write_text(CHAT_TEMPLATE)
    steps = {
        "size": {"longest_edge": 3 * EDGE},
        "max_image_size": {"longest_edge": EDGE},
        "image_mean": [0.4, 0.5, 0.6],
        "image_std": [0.3, 0.2, 0.25],
    }
    (folder / "preprocessor_config.json").write_text(json.dumps(steps))

    tower = {"hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 2}
    tower |= {"num_attention_heads": 2, "image_size": EDGE, "patch_size": 4}
    text = BASE_CONFIG | {"model_type": "llama", "vocab_size": VOCAB_SIZE + len(MARKERS)}
    text |= overrides
    config = transformers.Idefics3Config(
        vision_config=tower, text_config=text, image_token_id=IMAGE_TOKEN_ID, scale_factor=2
    )
    model, generator = transformers.Idefics3ForConditionalGeneration(config), torch.Generator()
    for weight in model.parameters():
        if weight.ndim > 1:
            weight.data.normal_(std=weight[0].numel() ** -0.5, generator=generator)
    model.to(torch.bfloat16).save_pretrained(folder)
    return folder


@functools.cache
def _reference(folder):
    pixels = Idefics3ImageProcessorPil.from_pretrained(folder)
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_file=str(folder / "tokenizer.json"))
    model = transformers.Idefics3ForConditionalGeneration.from_pretrained(folder, dtype="float32")
    return transformers.Idefics3Processor(pixels, tokenizer, TILE_TOKENS), model.eval()


def processed(folder, text, images, **options):
    """The prompt's ids, and the normalized pixels of all its tiles."""
    inputs = _reference(folder)[0](text=text, images=[images], return_tensors="pt", **options)
    return inputs["input_ids"][0].tolist(), inputs["pixel_values"][0]


@torch.no_grad()
def logprobs(folder, prompt, pixels, output, penalty=1.0):
    """Of each token of `prompt + output` but the first. The output's have a repetition penalty."""
    model, ids = _reference(folder)[1], torch.tensor([prompt + output])
    logits = model(input_ids=ids, pixel_values=pixels[None], use_cache=False).logits[0, :-1]
    for row in range(len(prompt) - 1, len(logits)):
        seen = logits[row, ids[0, : row + 1]]
        logits[row, ids[0, : row + 1]] = torch.where(seen > 0, seen / penalty, seen * penalty)
    return logits.log_softmax(-1).gather(1, ids[0, 1:, None])[:, 0].tolist()
