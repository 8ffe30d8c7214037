"""The traffic that every server is given."""

import random
from dataclasses import dataclass, field
from itertools import accumulate

from benchmarks.load import zipf

NAMES = [f"a{number}" for number in range(32)]


@dataclass(frozen=True)
class Workload:
    clients: int
    adapters: list  # Of each request. None is the base.
    prompts: list | None = None  # Each request's length, where the command's does not apply.
    starts: list | None = None  # The second before which each request is not sent.
    sampling: dict = field(default_factory=dict)

    @property
    def is_static(self):
        """Whether transformers could run it as plain batches."""
        return self.starts is None and not self.sampling


def poisson(count, per_second):
    draw = random.Random(0).expovariate
    return list(accumulate((draw(per_second) for _ in range(count - 1)), initial=0))


# A name starts with the clients and the adapters.
USUAL = {
    "1,none": Workload(1, [None] * 4),
    "32,none": Workload(32, [None] * 32),
    "1,1": Workload(1, NAMES[:1] * 4),
    "1,merged": Workload(1, ["merged"] * 4),
    "8,8": Workload(8, NAMES[:8] * 2),
    **{f"32,{n}": Workload(32, NAMES[:n] * (32 // n)) for n in (1, 2, 4, 8, 16, 32)},
    "32,zipf": Workload(32, zipf(NAMES, 32)),
}
WORKLOADS = USUAL | {
    "8,none": Workload(8, [None] * 8),
    "8,1": Workload(8, NAMES[:1] * 8),
    "128,1": Workload(128, NAMES[:1] * 128),
    "128,32": Workload(128, NAMES * 4),
    "32,1,top-p": Workload(32, NAMES[:1] * 32, sampling={"temperature": 0.8, "top_p": 0.9}),
    "32,zipf,poisson": Workload(32, zipf(NAMES, 32), starts=poisson(32, per_second=8)),
    "4,1,long": Workload(4, NAMES[:1] * 4, prompts=[2048] * 4),
    "8,1,interrupted": Workload(9, NAMES[:1] * 9, [16] * 8 + [2048], [0] * 8 + [0.3]),
}
