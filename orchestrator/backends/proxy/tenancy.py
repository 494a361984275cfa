"""Keeps tenants apart inside another engine, which sees only the router's own key."""

from typing import Any

from orchestrator.api.core.fields import Fields
from orchestrator.backends.proxy.upstream import Json
from orchestrator.observability import request_ids
from orchestrator.tenants import Tenant


def as_tenant(body: Json, tenant: Tenant, is_sglang: bool) -> Json:
    """Puts the tenant's name before each salt and id."""
    # The engine would obey a priority across keys.
    body = {key: value for key, value in body.items() if key != "priority"}
    fields = Fields(dict(body))
    for key in ("cache_salt", "extra_key") if is_sglang else ("cache_salt",):
        body[key] = _named(tenant, fields.take(key, str | list[str]) or "")
    if is_sglang:
        body["rid"] = _named(tenant, fields.take("rid", str | list[str]) or request_ids.mint())
    elif request_id := fields.take("request_id", str):
        body["request_id"] = _named(tenant, request_id)
    return body


def rids_of(body: Json) -> list[str]:
    rid = body.get("rid", [])
    return rid if isinstance(rid, list) else [rid]


def own_rid(tenant: Tenant, rid: str) -> str:
    """Takes an id as the client chose it, or as its reply showed it."""
    return rid if rid.startswith(f"{tenant.name}-") else f"{tenant.name}-{rid}"


def _named(tenant: Tenant, given: str | list[str]) -> Any:
    if isinstance(given, list):
        return [f"{tenant.name}-{each}" for each in given]
    return f"{tenant.name}-{given}"
