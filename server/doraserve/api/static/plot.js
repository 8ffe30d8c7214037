// The magnitude/direction plot: one point for each module.

import { adapterPath, call } from "./api.js";
import { byId, html, svg } from "./dom.js";

const HEIGHT = 250;
const MARGIN = { left: 66, right: 20, top: 10, bottom: 42 };
const COLOURS = 8;

let asked = 0;
let modules = [];

export function clearPlot(caption = "Press Plot beside an adapter.", kind = "muted") {
  asked += 1;
  modules = [];
  byId("plot-caption").textContent = caption;
  byId("plot-caption").className = kind;
  draw();
}

export async function showPlot(name) {
  clearPlot(`Analysing ${name}…`);
  const mine = asked;
  try {
    const analysis = await call("GET", `${adapterPath(name)}/analysis`);
    if (mine !== asked) return;
    const r = analysis.correlation;
    const correlation = r === null ? "undefined" : (r > 0 ? "+" : "") + r.toFixed(2);
    const isForeign = analysis.magnitudes?.looks_trained_on_base === false;
    const note = isForeign ? ". Its magnitudes do not look as if trained on this base." : "";
    clearPlot(`${name}: ${analysis.modules.length} modules, correlation ${correlation}${note}`);
    modules = analysis.modules;
    draw();
    byId("plot").scrollIntoView({ block: "nearest" });
  } catch (error) {
    if (mine === asked) clearPlot(error.message, "error");
  }
}

/** Round ticks that cover `values`, and where a value falls between two pixels. */
function axis(values, from, to) {
  const [least, greatest] = [Math.min(...values), Math.max(...values)];
  const span = greatest - least || greatest || 1;
  const power = 10 ** Math.floor(Math.log10(span / 4));
  const step = power * [1, 2, 5, 10].find((factor) => 4.001 * factor * power >= span);
  const first = Math.floor(least / step);
  const steps = Math.max(1, Math.ceil(greatest / step) - first);
  const at = (value) => from + ((to - from) * (value / step - first)) / steps;
  const label = (value) => (value && value < 1e-3 ? value.toExponential() : String(value));
  const ticks = Array.from({ length: steps + 1 }, (_, n) => (first + n) * step);
  return { at, ticks: ticks.map((tick) => [at(tick), label(Number(tick.toPrecision(10)))]) };
}

function draw() {
  const width = byId("plot").clientWidth;
  if (!modules.length || !width) return byId("plot").replaceChildren();
  const { left, top } = MARGIN;
  const [right, bottom] = [width - MARGIN.right, HEIGHT - MARGIN.bottom];
  const x = axis(modules.map((module) => module.direction_change), left, right);
  const y = axis(modules.map((module) => module.magnitude_change), bottom, top);
  const kindOf = (module) => module.path.split(".").at(-1);
  const kinds = [...new Set(modules.map(kindOf))];
  const series = (kind) => `series-${kinds.indexOf(kind) % COLOURS}`;
  const text = (place, content, anchor = "middle") =>
    svg("text", { ...place, "text-anchor": anchor }, content);
  const point = (module) => {
    const [across, up] = [module.direction_change, module.magnitude_change];
    const about = `${module.path}\ndirection ${across.toPrecision(3)}, magnitude ${up.toPrecision(3)}`;
    const place = { cx: x.at(across), cy: y.at(up), r: 3.2, class: series(kindOf(module)) };
    return svg("circle", place, svg("title", {}, about));
  };
  const chart = svg(
    "svg",
    { viewBox: `0 0 ${width} ${HEIGHT}`, role: "img", "aria-labelledby": "plot-title plot-caption" },
    ...x.ticks.flatMap(([at, label]) => [
      svg("line", { x1: at, x2: at, y1: top, y2: bottom }),
      text({ x: at, y: bottom + 16 }, label),
    ]),
    ...y.ticks.flatMap(([at, label]) => [
      svg("line", { x1: left, x2: right, y1: at, y2: at }),
      text({ x: left - 6, y: at + 4 }, label, "end"),
    ]),
    text({ x: (left + right) / 2, y: HEIGHT - 5 }, "Change of direction (1 − cosine)"),
    text({ transform: `translate(11 ${(top + bottom) / 2}) rotate(-90)` }, "Change of magnitude"),
    ...modules.map(point),
  );
  const legend = kinds.map((kind) => html("li", {}, html("i", { class: series(kind) }), kind));
  return byId("plot").replaceChildren(chart, html("ul", { class: "legend" }, ...legend));
}

addEventListener("resize", draw);
clearPlot();
