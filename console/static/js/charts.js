// Draws each [data-chart] with uPlot. console/web/charts.py describes the data.
const drawn = new Map();

function formatter(unit) {
  if (unit === "percent") return new Intl.NumberFormat("en", { style: "percent", maximumFractionDigits: 1 }).format;
  const plain = new Intl.NumberFormat("en", { notation: "compact", maximumSignificantDigits: 4 }).format;
  const extreme = (value) => value !== 0 && (Math.abs(value) < 1e-3 || Math.abs(value) >= 1e15);
  return (value) => (extreme(value) ? value.toExponential(1) : plain(value));
}

// A canvas cannot read light-dark(), so the browser resolves the token on an element first.
function colour(element, token) {
  element.style.color = `var(--${token})`;
  const resolved = getComputedStyle(element).color;
  element.style.color = "";
  return resolved;
}

function readout(element, chart, format) {
  const box = Object.assign(document.createElement("div"), { className: "readout", hidden: true });
  element.append(box);
  return ({ cursor, data, width }) => {
    box.hidden = cursor.idx == null;
    if (box.hidden) return;
    const lines = chart.series.flatMap(({ label }, index) => {
      const value = data[index + 1][cursor.idx];
      return value == null ? [] : `${label}  ${format(value)}`.trim();
    });
    box.textContent = [`${chart.x_label} ${data[0][cursor.idx].toLocaleString("en")}`, ...lines].join("\n");
    const onLeft = cursor.left > width / 2;
    Object.assign(box.style, { left: onLeft ? "52px" : "", right: onLeft ? "" : "0" });
  };
}

function line(element, { tone, x }, alone) {
  const stroke = colour(element, tone);
  const fill = alone ? stroke.replace("rgb(", "rgba(").replace(")", ", 0.07)") : undefined;
  return { stroke, fill, width: 1.75, points: { show: x.length < 16, size: 6, fill: stroke } };
}

// A headline chart includes zero, so that noise does not look like a climb.
function yRange(element, chart) {
  if (chart.unit === "percent") return [0, 1];
  const zero = element.closest(".tall") ? [0] : [];
  return (_, min, max) => {
    if (!min && !max) return [0, 1];
    return uPlot.rangeNum(Math.min(min, ...zero), Math.max(max, ...zero), 0.1, true);
  };
}

function options(element, chart) {
  const format = formatter(chart.unit);
  const font = `11px ${getComputedStyle(element).fontFamily}`;
  const axis = { stroke: colour(element, "muted"), font, ticks: { show: false } };
  const wholeSteps = Array.from({ length: 19 }, (_, power) => [1, 2, 5].map((digit) => digit * 10 ** power)).flat();
  const around = (_, min, max) => (min === max ? [min - 1, max + 1] : [min, max]);
  return {
    width: element.clientWidth,
    height: element.clientHeight,
    padding: [8, 10, 0, 0],
    legend: { show: false },
    cursor: { y: false },
    scales: { x: { time: false, range: around }, y: { range: yRange(element, chart) } },
    axes: [
      { ...axis, size: 22, grid: { show: false }, incrs: wholeSteps },
      { ...axis, size: 48, space: 26, grid: { stroke: colour(element, "line"), width: 1 }, values: (_, ticks) => ticks.map(format) },
    ],
    series: [{}, ...chart.series.map((series) => line(element, series, chart.series.length === 1))],
    hooks: { setCursor: [readout(element, chart, format)] },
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
  const chart = JSON.parse(source);
  const data = uPlot.join(chart.series.map(({ x, y }) => [x, y]));
  const shape = chart.series.map(({ label, x }) => [label, x.length < 16]).join();
  if (last?.shape === shape) {
    const { min, max } = last.plot.scales.x;
    const zoomed = min > last.plot.data[0][0] || max < last.plot.data[0].at(-1);
    last.plot.setData(data, !zoomed);
    last.source = source;
    return;
  }
  erase(element);
  drawn.set(element, { source, shape, plot: new uPlot(options(element, chart), data, element) });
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

drawAll();
document.addEventListener("htmx:afterSettle", drawAll);
document.addEventListener("theme:changed", redrawAll);
matchMedia("(prefers-color-scheme: dark)").addEventListener("change", redrawAll);
