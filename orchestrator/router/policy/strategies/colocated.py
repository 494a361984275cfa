"""Runs both phases on one rank, whatever its role: the soonest to answer of those with room."""

from dataclasses import replace

from orchestrator.router.policy.placement import Candidates, Placement


def place(candidates: Candidates) -> Placement | None:
    options = candidates.best_first(candidates.sample(None, candidates.pins.colocated))
    if roomy := next((each for each in options if candidates.can_decode(each.prefill)), None):
        return roomy
    return replace(options[0], fits=False) if options else None
