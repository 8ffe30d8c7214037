"""`doraserve inspect`: say whether an adapter can be served, and what it changes"""

import argparse
import json
from dataclasses import asdict
from importlib.util import find_spec
from pathlib import Path
from typing import TYPE_CHECKING, Any

from doraserve.cli.subject import add_subject, check_subject
from doraserve.cli.table import print_table
from doraserve.errors import DoraserveError
from doraserve.logs import printable
from doraserve.sizes import format_size

if TYPE_CHECKING:
    from dora_adapters.analysis import Analysis
    from doraserve.catalog.offline import Checked

PLOT_FORMATS = (".png", ".svg", ".pdf")


def configure(parser: argparse.ArgumentParser) -> None:
    parser.set_defaults(run=run)
    parser.epilog = "The exit status is 1 if the adapter cannot be served."
    add_subject(parser)
    parser.add_argument("--json", action="store_true", help="print the report as JSON")
    parser.add_argument(
        "--plot", type=_plot_file, metavar="FILE.png", help="draw magnitude against direction"
    )


def run(arguments: argparse.Namespace) -> None:
    if arguments.plot and not find_spec("matplotlib"):
        raise DoraserveError("--plot needs the plot extra: pip install '.[plot]'")
    try:
        checked = check_subject(arguments, to_serve=True)
    except DoraserveError as error:
        if arguments.json:
            refusal = {"adapter": arguments.adapter, "servable": False, "reason": str(error)}
            print(json.dumps(refusal, indent=2))
        raise

    from dora_adapters.analysis import analyse

    analysis = analyse(checked.adapter, checked.base)
    report = _report(arguments.adapter, checked, analysis)
    if arguments.json:
        print(json.dumps(report, indent=2))
    else:
        _print(report)
    if arguments.plot:
        from dora_adapters.plot import save_plot

        try:
            save_plot(analysis, printable(arguments.adapter[-60:]), arguments.plot)
        except OSError as error:
            raise DoraserveError(f"cannot write {arguments.plot}: {error.strerror}") from error


def _plot_file(text: str) -> Path:
    path = Path(text)
    if path.suffix.lower() not in PLOT_FORMATS:
        raise argparse.ArgumentTypeError(f"{text!r} must end in one of {', '.join(PLOT_FORMATS)}")
    if not path.parent.is_dir():
        raise argparse.ArgumentTypeError(f"{str(path.parent)!r} is not a folder")
    return path


def _report(source: str, checked: "Checked", analysis: "Analysis") -> dict[str, Any]:
    from dora_adapters.analysis import bfloat16_rounding

    adapter, summary = checked.adapter, checked.version.summary
    rounding = bfloat16_rounding(adapter, checked.base)
    return {
        "adapter": source,
        "base": checked.base.name,
        "servable": True,
        "reason": None,
        "warnings": summary.warnings,
        "digest": summary.digest,
        "kind": summary.kind,
        "rank": summary.rank,
        "ranks": sorted({update.rank for update in adapter.updates.values()}),
        "targets": summary.modules,
        "replaced": sorted({*adapter.parameters, *(f"{p}.weight" for p in adapter.token_rows)}),
        "dtype": str(checked.base.dtype).removeprefix("torch."),
        "bytes": summary.bytes,
        "merged_bytes": checked.version.merged_bytes,
        "bfloat16_merge": rounding and asdict(rounding),
        **asdict(analysis),
    }


def _print(report: dict[str, Any]) -> None:
    rows = [
        (
            *(module["path"], module["rank"]),
            *(f"{module[change]:.2e}" for change in ("magnitude_change", "direction_change")),
            f"{module['gain_min']:.4f} to {module['gain_max']:.4f}",
        )
        for module in report["modules"]
    ]
    if rows:
        print_table(("MODULE", "RANK", "MAGNITUDE", "DIRECTION", "GAIN"), rows)
        print()
    for label, text in _summary(report):
        print(f"{label:<16}{printable(text)}")


def _summary(report: dict[str, Any]) -> list[tuple[str, str]]:
    kind = {"dora": "DoRA", "lora": "LoRA"}[report["kind"]]
    memory = f"about {format_size(report['bytes'])} in {report['dtype']}"
    if report["merged_bytes"]:
        memory += f", and {format_size(report['merged_bytes'])} more if merged"
    lines = [
        ("Adapter", f"{report['adapter']} ({report['digest'][:19]})"),
        ("Servable", f"yes, on {report['base']}"),
        ("Kind", f"{kind}, rank {', '.join(map(str, report['ranks'])) or 0}"),
        ("Targets", ", ".join(report["targets"]) or "none"),
        ("Memory", memory),
        ("Correlation", f"{_signed(report['correlation'])}, of magnitude and direction changes"),
    ]
    if replaced := report["replaced"]:
        more = f" and {len(replaced) - 3} more" if len(replaced) > 3 else ""
        lines.append(("Also replaces", ", ".join(replaced[:3]) + more))
    if rounding := report["bfloat16_merge"]:
        error, unchanged = rounding["relative_error"], rounding["unchanged_share"]
        text = f"{error:.1%} error in the update; {unchanged:.1%} of changed weights round back"
        lines.append(("bfloat16 merge", text))
    if fit := report["magnitudes"]:
        verdict = "look" if fit["looks_trained_on_base"] else "do NOT look"
        figures = f"correlation {_signed(fit['correlation'])}, ratio {fit['median_ratio']:.3f}"
        lines.append(("Magnitudes", f"{verdict} as if trained on this base ({figures})"))
    return lines + [("Warning", warning) for warning in report["warnings"]]


def _signed(correlation: float | None) -> str:
    return "undefined" if correlation is None else f"{correlation:+.2f}"
