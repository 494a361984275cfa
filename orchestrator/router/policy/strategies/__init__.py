"""The ways to place a request. Each module's `place` is a `Strategy`, and `Placer` picks one."""

from collections.abc import Callable

from orchestrator.router.policy.placement import Candidates, Placement

# A strategy returns None only if no rank that may take the request is up. If none has room, it
# returns its best placement with `fits` false, and admission decides whether the request waits.
Strategy = Callable[[Candidates], Placement | None]
