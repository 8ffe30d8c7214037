"""The magnitude/direction plot, as a file. Needs matplotlib."""

from pathlib import Path

from matplotlib.figure import Figure

from dora_adapters.analysis import Analysis

MARKERS = "osD^vP*X<>"


def save_plot(analysis: Analysis, title: str, path: Path) -> None:
    """One point for each module. Its suffix gives the file's format."""
    figure = Figure(figsize=(7.5, 4.8), dpi=150, layout="constrained")
    axes = figure.subplots()
    groups: dict[str, list[tuple[float, float]]] = {}
    for module in analysis.modules:
        point = module.direction_change, module.magnitude_change
        groups.setdefault(module.path.rpartition(".")[2], []).append(point)
    for index, (name, points) in enumerate(groups.items()):
        xs, ys = zip(*points, strict=True)
        marker = MARKERS[index % len(MARKERS)]
        axes.scatter(xs, ys, s=22, alpha=0.8, label=name, marker=marker, linewidths=0)
    correlation = "undefined" if analysis.correlation is None else f"{analysis.correlation:+.2f}"
    # Or a name with two dollar signs would be read as a formula.
    axes.set_title(f"{title}\ncorrelation {correlation}", parse_math=False)
    axes.set_xlabel("Change of direction (mean of 1 - cosine)")
    axes.set_ylabel("Change of magnitude (mean absolute)")
    axes.ticklabel_format(scilimits=(-3, 3))
    axes.spines[["top", "right"]].set_visible(False)
    axes.grid(alpha=0.25)
    if groups:
        figure.legend(loc="outside right center", frameon=False)
    figure.savefig(path)
