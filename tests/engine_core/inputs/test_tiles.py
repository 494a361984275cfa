"""How prompts with images share steps."""

import math

from engine_core.batch import Batch, SpanResult
from engine_core.kv_cache.page_pool import PagePool
from prefill_worker.scheduler import PrefillScheduler
from tests.support.sequences import make_sequence
from wire_protocol.costs import Costs
from wire_protocol.request import MultimodalInputs, MultimodalItem, WireTensor

COSTS = Costs(step=0, token=1, draw=0, pair=0, context=0, copy=0, chunk_tokens=1024)


def test_a_tile_has_a_step_to_itself_and_a_postponed_image_lets_text_pass():
    pages = PagePool(100, "")
    scheduler = PrefillScheduler(pages, fetch_prefix=lambda sequence: False)
    image, text = make_sequence(range(40)), make_sequence(range(100, 105))
    pixels = WireTensor("uint8", [], b"")
    items = [MultimodalItem(offsets=[(at, at + 9)], feature=pixels) for at in (2, 14, 26)]
    image.request.multimodal_inputs = MultimodalInputs(mm_items=items)
    image.deadline, text.deadline = 1, 2
    scheduler.add(image)
    scheduler.add(text)

    def step():
        batch = Batch()
        scheduler.fill(batch, COSTS, math.inf, spare=0)
        for span in batch.spans:
            pages.advance(span.sequence, span.end)
            scheduler.advance(span, SpanResult())
        return [(span.sequence, span.start, span.end) for span in batch.spans]

    assert step() == [(image, 0, 14)]
    scheduler.postpone(image, 3)
    assert [step() for _ in range(3)] == [[(text, 0, 5)], [(image, 14, 26)], [(image, 26, 40)]]
