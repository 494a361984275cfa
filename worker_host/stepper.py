"""What a rank's compute thread does: load and time its models, then run each batch."""

import os
from functools import partial

from engine_core.batch import PAGE_TOKENS, Batch, SpanResult
from engine_core.runner.cost_model import CostModel
from engine_core.runner.draft_model import DraftModel
from engine_core.runner.engine import Engine
from engine_core.runner.executor import TpGroup
from engine_core.runner.isolation import run_isolated
from engine_core.runner.model_runner import Runner
from engine_core.runner.overlap import Overlap
from wire_protocol.costs import Costs
from wire_protocol.ranks import RankSettings
from worker_host.calibration import calibrate
from worker_host.loading import cache_groups, load_draft_engine


class Stepper:
    """Runs a rank's batches. Make it, and call it, on the thread that made the engine."""

    def __init__(
        self, engine: Engine, tp_group: TpGroup, settings: RankSettings, threads: int
    ) -> None:
        self.runner = Runner(engine, threads, tp_group)
        self.eos = engine.config.eos_token_ids
        self.cost_model = _warm_up(self.runner, engine)
        # A hook might refuse a draft token, which would fail a sound request.
        self.draft_tokens = 0 if engine.config.input_hook else settings.draft_tokens
        self.step_tokens = engine.step_tokens
        self.cache_groups = cache_groups(engine, bool(settings.draft_model))
        # A hook is given token ids, which a step that overlaps the last does not have yet.
        overlaps = engine.graphs and not engine.config.input_hook
        self._overlap = Overlap(self.runner) if overlaps else None
        self.draft_costs: Costs | None = None
        self._draft_model = None
        if draft := load_draft_engine(settings, engine):
            groups = self.cache_groups.count
            self._draft_model = DraftModel(draft, engine.config.vocab_size, threads, groups)
            self.draft_costs = _warm_up(self._draft_model.runner, draft).costs
        self._cores = settings.cores

    def run(
        self, batch: Batch | None, cores: tuple[int, ...]
    ) -> tuple[Batch, list[SpanResult]] | None:
        """Returns the step that has ended, which on a GPU is the one before `batch`.

        With no `cores`, the thread stays on the cores that it has.
        """
        if cores and cores != self._cores:
            os.sched_setaffinity(0, cores)
            self._cores, self.runner.threads = cores, len(cores)
        if batch and self._draft_model:
            self._draft_model.propose(batch, self.runner.threads)
        if self._overlap:
            return self._overlap.run(batch)
        return (batch, run_isolated(self.runner, batch)) if batch else None


def _warm_up(runner: Runner, engine: Engine) -> CostModel:
    runner.warm_up()
    pool, groups = runner.pool, len(runner.pool.groups)
    limit = min(engine.config.max_positions, pool.pages // groups * PAGE_TOKENS)

    def copy_page() -> None:
        for page in range(groups):
            pool.copy_page(page, pool.pages + 1)
        engine.ops.mark()()

    measure = partial(calibrate, runner.run, limit, runner.chunk_tokens, copy_page, groups)
    if pool.tensor.is_cuda:
        measure()  # A shape's first step loads kernels, which can take many times as long.
    return measure()
