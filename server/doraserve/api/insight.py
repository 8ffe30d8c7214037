"""The admin routes that only look: what an adapter changes, and how much it is used."""

from collections import defaultdict
from typing import Annotated

from fastapi import Path, Request
from prometheus_client.parser import text_string_to_metric_families
from pydantic import BaseModel, Field

from dora_adapters.analysis import Analysis
from doraserve.api.guards import admin_router
from doraserve.api.metrics import BASE, LABELLED_ADAPTERS, OTHER
from doraserve.api.service import service_of

router = admin_router("Admin")

COUNTERS = {
    f"doraserve_{name}_total": name for name in ("requests", "prompt_tokens", "generated_tokens")
}


class Counts(BaseModel):
    requests: int = 0
    prompt_tokens: int = 0
    generated_tokens: int = 0


class Traffic(BaseModel):
    adapters: dict[str, Counts] = Field(
        description=f"By name. `{BASE}` is the base model, and `{OTHER}` is all adapters after "
        f"the first {LABELLED_ADAPTERS} that were used."
    )


@router.get("/admin/adapters/{name}/analysis")
async def analysis(
    name: Annotated[str, Path(openapi_examples={"example": {"value": "pirate"}})], request: Request
) -> Analysis:
    """How it changes each weight's magnitude and direction. It is not loaded for this."""
    return await service_of(request).engine.adapters.analysis(name)


@router.get("/admin/traffic")
async def traffic(request: Request) -> Traffic:
    """The requests that have ended since this server started, as `/metrics` counts them."""
    lines = service_of(request).metrics.render().decode().splitlines(keepends=True)
    # The histograms are most of the text, and slow to parse.
    wanted = "".join(line for line in lines if line.startswith(tuple(COUNTERS)))
    totals: defaultdict[str, dict[str, int]] = defaultdict(lambda: defaultdict(int))
    for family in text_string_to_metric_families(wanted):
        for sample in family.samples:
            totals[sample.labels["adapter"]][COUNTERS[sample.name]] += int(sample.value)
    return Traffic(adapters={name: Counts(**counts) for name, counts in totals.items()})
