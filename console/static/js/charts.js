// Draws each [data-chart] with uPlot. console/web/charts.py describes the data.
// Charts that have the same x-axis share their cursor and their zoom.
const drawn = new Map();
const zooms = new Map();
const FEW_POINTS = 16;
const READOUT_LINES = 10;
let highlighted = null;

const plain = new Intl.NumberFormat("en", { notation: "compact", maximumSignificantDigits: 4 }).format;
const isExtreme = (value) => value !== 0 && (Math.abs(value) < 1e-3 || Math.abs(value) >= 1e15);
const number = (value) => (isExtreme(value) ? value.toExponential(1) : plain(value));
const whole = (value) => value.toLocaleString("en");
const FORMATS = {
  number,
  percent: new Intl.NumberFormat("en", { style: "percent", maximumFractionDigits: 1 }).format,
  points: (value) => `${value > 0 ? "+" : ""}${plain(100 * value)}`,
  Step: whole,
  Report: whole,
  Cost: (value) => `$${number(value)}`,
  "Whole cost": (value) => `$${number(value)}`,
  Time(value) {
    const parts = { h: Math.floor(value / 3600), m: Math.floor((value % 3600) / 60), s: +(value % 60).toFixed(value < 60 ? 3 : 0) };
    return Object.entries(parts).flatMap(([unit, size]) => (size ? size + unit : [])).join(" ") || "0";
  },
};
const ROUND = Array.from({ length: 19 }, (_, power) => [1, 2, 5].map((digit) => digit * 10 ** power)).flat();
const SECONDS = [0.001, 0.01, 0.1, 1, 2, 5, 10, 30, ...[1, 2, 5, 10, 30].map((n) => n * 60), ...ROUND.map((n) => n * 3600)];
const TICKS = { Step: ROUND, Report: ROUND, Tokens: ROUND, Time: SECONDS };

// uPlot's own log scale fails on zero and on tiny values, so it is given logarithms on a linear one.
const LINEAR = { to: (value) => value, from: (value) => value };
const LOG = { to: (value) => (value > 0 ? Math.log10(value) : null), from: (value) => +(10 ** value).toPrecision(12) };

function logTicks(plot, axis, min, max, increment) {
  const stride = Math.ceil(increment);
  const ticks = [];
  if (max - min < 0.7) {
    const step = 10 ** Math.floor(Math.log10(10 ** max - 10 ** min)) / 2;
    for (let n = Math.ceil(10 ** min / step); n * step <= 10 ** max && ticks.length < 20; n++) ticks.push(Math.log10(n * step));
    return ticks.filter((_, index) => index % Math.ceil(ticks.length / 5) === 0);
  }
  for (let power = Math.floor(min / stride) * stride; power <= max; power += stride) {
    ticks.push(...(max - min < 2 ? [1, 2, 5] : [1]).map((digit) => power + Math.log10(digit)));
  }
  return ticks.filter((tick) => tick >= min && tick <= max);
}

function parse(source) {
  const chart = JSON.parse(source);
  [chart.x, chart.y] = ["x", "y"].map((axis) => (chart.log.includes(axis) ? LOG : LINEAR));
  for (const series of chart.series) {
    const shown = series.x.map((x) => chart.x.to(x) !== null);
    const place = (values, scale) => values?.filter((_, index) => shown[index]).map(scale.to);
    series.counts = place(series.counts, LINEAR);
    series.x = place(series.x, chart.x);
    for (const name of ["y", "raw", "low", "high"]) series[name] = place(series[name], chart.y);
  }
  chart.series = chart.series.filter(({ x }) => x.length);
  return chart;
}

// A canvas cannot read light-dark(), so the browser resolves the token on an element first.
function colour(element, token) {
  element.style.color = `var(--${token})`;
  const resolved = getComputedStyle(element).color;
  element.style.color = "";
  return resolved;
}

const faded = (rgb, alpha) => rgb.replace("rgb(", "rgba(").replace(")", `, ${alpha})`);
const make = (tag, properties) => Object.assign(document.createElement(tag), properties);

// Each line's point nearest to x. A line that does not reach x has none.
function readings(chart, x) {
  return chart.series.flatMap((series) => {
    if (x < series.x[0] || x > series.x.at(-1)) return [];
    const after = series.x.findIndex((each) => each >= x);
    const at = after && x - series.x[after - 1] < series.x[after] - x ? after - 1 : after;
    return series.y[at] === null ? [] : { series, at, y: series.y[at] };
  });
}

function readoutLine({ series, at }, chart, isNearest) {
  const shown = (values) => (values[at] === null ? "…" : FORMATS[chart.unit](chart.y.from(values[at])));
  const details = [
    series.raw && `raw ${shown(series.raw)}`,
    series.low && `${shown(series.low)} to ${shown(series.high)}`,
    series.counts && `n=${series.counts[at]}`,
  ];
  const line = make("div", { className: isNearest ? "nearest" : "" });
  line.append(
    make("span", { className: `dot ${series.tone}` }),
    make("span", { className: "truncate", textContent: series.label }),
    make("span", { textContent: shown(series.y) }),
    make("span", { className: "muted", textContent: details.filter(Boolean).join(", ") }),
  );
  return line;
}

function readout(element, state) {
  const box = make("div", { className: "readout", hidden: true });
  element.append(box);
  return (plot) => {
    const { cursor, data, width } = plot;
    const { chart } = state;
    // Beside the chart that is pointed at, a long list would hide more than it says.
    box.hidden = cursor.idx == null || (chart.series.length > 3 && !element.matches(":hover"));
    if (box.hidden) return;
    const [x, y] = [data[0][cursor.idx], plot.posToVal(cursor.top, "y")];
    const near = readings(chart, x).sort((a, b) => Math.abs(a.y - y) - Math.abs(b.y - y));
    const lines = near.slice(0, READOUT_LINES).sort((a, b) => b.y - a.y);
    box.replaceChildren(
      `${chart.x_label} ${(FORMATS[chart.x_label] ?? number)(chart.x.from(x))}`,
      ...lines.map((each) => readoutLine(each, chart, near.length > 3 && each === near[0])),
      near.length > lines.length ? `and ${near.length - lines.length} more` : "",
    );
    const onLeft = cursor.left > width / 2;
    Object.assign(box.style, { left: onLeft ? "52px" : "", right: onLeft ? "" : "0" });
  };
}

const isDimmed = ({ label }, chart) => label !== highlighted && chart.series.some((each) => each.label === highlighted);

function line(element, state, index) {
  const { tone, x, dash } = state.chart.series[index];
  const full = (state.colours[index] = colour(element, tone));
  const stroke = () => (isDimmed(state.chart.series[index], state.chart) ? faded(full, 0.12) : full);
  const { series, log } = state.chart;
  const isPlain = series.length === 1 && !log.length && !series[0].low && !series[0].raw;
  return {
    stroke,
    fill: isPlain ? faded(full, 0.07) : undefined,
    width: series.length > 3 ? 1.25 : 1.75,
    dash: dash ? dash.split(" ").map((size) => size * devicePixelRatio) : [],
    points: { show: x.length < FEW_POINTS, size: 6, fill: stroke, stroke },
  };
}

// Bands, whiskers and the values before smoothing, which uPlot need not know about.
function drawBehind(plot, { chart, colours }) {
  const { ctx, bbox } = plot;
  const at = (x, y) => [plot.valToPos(x, "x", true), plot.valToPos(y, "y", true)];
  ctx.save();
  ctx.beginPath();
  ctx.rect(bbox.left, bbox.top, bbox.width, bbox.height);
  ctx.clip();
  ctx.setLineDash([]);
  ctx.lineWidth = devicePixelRatio;
  chart.series.forEach((series, index) => {
    if (isDimmed(series, chart)) return;
    const { x, raw, low, high } = series;
    const [strokes, area] = [new Path2D(), new Path2D()];
    x.forEach((here, i) => {
      const join = (from, to) => (strokes.moveTo(...from), strokes.lineTo(...to));
      if (raw?.[i] != null && raw[i - 1] != null) join(at(x[i - 1], raw[i - 1]), at(here, raw[i]));
      if (low?.[i] == null || high[i] === null) return;
      if (x.length < FEW_POINTS) join(at(here, low[i]), at(here, high[i]));
      if (low[i - 1] == null || high[i - 1] === null) return;
      area.moveTo(...at(here, low[i]));
      for (const corner of [[here, high[i]], [x[i - 1], high[i - 1]], [x[i - 1], low[i - 1]]]) area.lineTo(...at(...corner));
    });
    ctx.strokeStyle = faded(colours[index], low ? 0.7 : chart.series.length > 3 ? 0.1 : 0.25);
    ctx.fillStyle = faded(colours[index], 0.15);
    ctx.stroke(strokes);
    ctx.fill(area);
  });
  ctx.restore();
}

function xRange({ chart }) {
  const ends = chart.series.flatMap(({ x }) => [x[0], x.at(-1)]);
  const zoom = zooms.get(chart.x_label)?.map(chart.x.to);
  const [min, max] = zoom && !zoom.includes(null) ? zoom : [Math.min(...ends), Math.max(...ends)];
  if (chart.x_label === "Whole cost") return [0, 1.1 * max || 1];
  return min === max ? [min - 1, max + 1] : [min, max];
}

// A headline chart includes zero, so that noise does not look like a climb.
function yRange(element, state) {
  const { chart } = state;
  if (chart.unit === "percent" && chart.y === LINEAR) return [0, 1];
  const [left, right] = xRange(state);
  let [min, max] = element.closest(".tall") && chart.y === LINEAR ? [0, 0] : [Infinity, -Infinity];
  for (const { x, y, raw = y, low = y, high = y } of chart.series) {
    x.forEach((here, i) => {
      if ((x[i + 1] ?? here) < left || (x[i - 1] ?? here) > right) return;
      for (const value of [y[i], raw[i], low[i], high[i]]) {
        if (value !== null) [min, max] = [Math.min(min, value), Math.max(max, value)];
      }
    });
  }
  if (chart.y === LOG && min <= max) return [min - 0.05 * (max - min || 1), max + 0.05 * (max - min || 1)];
  return min > max || (!min && !max) ? [0, 1] : uPlot.rangeNum(min, max, 0.1, true);
}

// A page that keeps the zoom in its address has a field for it, and answers with finer points.
function zoomTo(element, label, range) {
  if (!range && !zooms.size) return;
  const field = element.closest("form")?.elements.zoom;
  if (field) zooms.clear();
  if (range) zooms.set(label, range);
  else zooms.delete(label);
  for (const { plot } of drawn.values()) plot.setData(plot.data);
  if (!field) return;
  field.value = range ? [label.toLowerCase(), ...range.map((end) => +end.toPrecision(10))].join("~") : "";
  field.dispatchEvent(new Event("change", { bubbles: true }));
}

function zoomToSelection(plot, element, { chart }) {
  const { left, width } = plot.select;
  plot.setSelect({ width: 0, height: 0 }, false);
  if (width > 4) zoomTo(element, chart.x_label, [left, left + width].map((end) => chart.x.from(plot.posToVal(end, "x"))));
}

function options(element, state) {
  const { chart } = state;
  const font = `11px ${getComputedStyle(element).fontFamily}`;
  const axis = (scale, format, incrs) => ({
    stroke: colour(element, "muted"),
    font,
    ticks: { show: false },
    values: (_, ticks) => ticks.map((tick) => format(scale.from(tick))),
    ...(scale === LOG ? { splits: logTicks } : incrs && { incrs }),
  });
  // A gain is plotted against a run's whole cost, so it follows no other chart.
  const isAlone = chart.x_label === "Whole cost";
  const sync = { key: chart.x_label, filters: { pub: (type) => type === "mousemove" || type === "mouseleave" } };
  return {
    width: element.clientWidth,
    height: element.clientHeight,
    padding: [8, 18, 0, 0],
    legend: { show: false },
    cursor: { y: false, drag: { setScale: false, x: !isAlone }, ...(!isAlone && { sync }) },
    scales: { x: { time: false, range: () => xRange(state) }, y: { range: () => yRange(element, state) } },
    axes: [
      { ...axis(chart.x, FORMATS[chart.x_label] ?? number, TICKS[chart.x_label]), size: 22, space: 60, grid: { show: false } },
      { ...axis(chart.y, FORMATS[chart.unit]), size: 48, space: 26, grid: { stroke: colour(element, "line"), width: 1 } },
    ],
    series: [{}, ...chart.series.map((_, index) => line(element, state, index))],
    hooks: {
      setCursor: [readout(element, state)],
      setSelect: [(plot) => zoomToSelection(plot, element, state)],
      drawAxes: [(plot) => drawBehind(plot, state)],
    },
  };
}

const resizing = new ResizeObserver((entries) => {
  for (const { target } of entries) {
    drawn.get(target)?.plot.setSize({ width: target.clientWidth, height: target.clientHeight });
  }
});

function erase(element) {
  drawn.get(element)?.plot.destroy();
  drawn.delete(element);
  resizing.unobserve(element);
  element.replaceChildren();
}

function draw(element) {
  const source = element.dataset.chart;
  const last = drawn.get(element);
  if (last?.source === source) return;
  const chart = parse(source);
  if (chart.zoom) zooms.set(chart.x_label, chart.zoom);
  else if (element.closest("form")?.elements.zoom) zooms.delete(chart.x_label);
  const data = chart.series.length && uPlot.join(chart.series.map(({ x, y }) => [x, y]));
  const shape = [chart.log, chart.series.map(({ label, tone, dash, x, raw }) => [label, tone, dash, x.length < FEW_POINTS, !raw])].join();
  if (last?.shape === shape) return Object.assign(last, { source, chart }).plot.setData(data);
  erase(element);
  if (!data) return;
  const state = { source, shape, chart, colours: [] };
  state.plot = new uPlot(options(element, state), data, element);
  drawn.set(element, state);
  resizing.observe(element);
}

function drawAll() {
  [...drawn.keys()].filter((element) => !element.isConnected).forEach(erase);
  document.querySelectorAll("[data-chart]").forEach(draw);
}

function redrawAll() {
  [...drawn.keys()].forEach(erase);
  drawAll();
}

// Pointing at an entry of a legend, or tabbing to it, dims the other lines.
function highlight({ target }) {
  const label = target.closest?.("[data-line]")?.dataset.line ?? null;
  if (label === highlighted) return;
  highlighted = label;
  for (const { plot } of drawn.values()) plot.redraw(false);
}

drawAll();
document.addEventListener("mouseover", highlight);
document.addEventListener("focusin", highlight);
document.addEventListener("dblclick", ({ target }) => {
  const element = target.closest("[data-chart]");
  if (drawn.has(element)) zoomTo(element, drawn.get(element).chart.x_label, null);
});
document.addEventListener("click", ({ target }) => target.matches("[data-unzoom]") && zoomTo(target, null, null));
document.addEventListener("htmx:afterSettle", drawAll);
document.addEventListener("theme:changed", redrawAll);
matchMedia("(prefers-color-scheme: dark)").addEventListener("change", redrawAll);
