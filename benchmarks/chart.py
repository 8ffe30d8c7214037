"""Tokens/s against the number of adapters."""

from matplotlib.figure import Figure

COUNTS = ["none", "1", "2", "4", "8", "16", "32"]


def save_chart(rates, path):
    """`rates` maps each system to its tokens/s by workload."""
    figure = Figure(figsize=(7, 4), dpi=130, layout="constrained")
    axes = figure.subplots()
    for system, own in rates.items():
        points = [(x, own[f"32,{n}"]) for x, n in enumerate(COUNTS) if f"32,{n}" in own]
        if points:
            axes.plot(*zip(*points, strict=True), marker="o", label=system)
    axes.set_xticks(range(len(COUNTS)), COUNTS)
    axes.set(xlabel="Adapters in use by 32 clients", ylabel="Output tokens/s", ylim=0)
    axes.spines[["top", "right"]].set_visible(False)
    axes.grid(alpha=0.25)
    figure.legend(loc="outside upper center", ncols=3, frameon=False)
    figure.savefig(path)
