// The curve of a step series, with the selected step's attention as arcs, and the attention entropy heatmap.

// In pixels. The heatmap also starts at PLOT_LEFT, so that the steps of both charts are aligned.
const PLOT_LEFT = 56;
const PLOT_TOP = 10;
const PLOT_BOTTOM = 98;
const PLOT_PADDING = 6;
const MAX_ARC_DEPTH = 38;

const curve = getElement("curve");
const heatmapCanvas = getElement("heatmap").querySelector("canvas");

function createSvgElement(tag, attributes, children = []) {
  return populateElement(document.createElementNS(curve.namespaceURI, tag), attributes, children);
}

function drawCurve(trace, seriesName, selectedStep) {
  const values = trace.step_series[seriesName];
  curve.toggleAttribute("hidden", !values);
  if (!values) return;
  const plotRight = curve.clientWidth;
  const stepWidth = (plotRight - PLOT_LEFT) / values.length;
  const threshold = seriesName === REASONING_SCORE ? trace.threshold : null;
  const [min, max] = computeRange([...values, threshold]);
  const baseline = PLOT_BOTTOM - PLOT_PADDING;
  const getX = (step) => PLOT_LEFT + (step + 0.5) * stepWidth;
  const getY = (value) => (max > min ? baseline - ((value - min) / (max - min)) * (baseline - PLOT_TOP) : PLOT_BOTTOM / 2);
  const scoredSteps = [...values.keys()].filter((step) => values[step] != null);

  const createMarker = (step) => {
    const mark = trace.marks[step];
    const cx = getX(step);
    const cy = getY(values[step]);
    if (!mark) return createSvgElement("circle", { class: "point line0", cx, cy, r: Math.min(3, stepWidth / 3) });
    const tipOffset = mark === "shallow" ? 5 : -5;
    return createSvgElement("path", { class: `point ${mark}`, d: `M${cx} ${cy + tipOffset}l5 ${-1.8 * tipOffset}h-10z` });
  };
  const createArc = (attendedStep, rank) => {
    const startX = getX(selectedStep);
    const endX = getX(attendedStep);
    const controlY = PLOT_BOTTOM + 2 * MAX_ARC_DEPTH * Math.sqrt((selectedStep - attendedStep) / values.length);
    return createSvgElement("path", {
      class: `arc ${trace.marks[attendedStep] ?? "line2"}`,
      d: `M${startX} ${PLOT_BOTTOM}Q${(startX + endX) / 2} ${controlY} ${endX} ${PLOT_BOTTOM}`,
      "stroke-width": 2.6 - 0.4 * rank,
    });
  };
  const createTickLabel = (value) => {
    const label = (value === threshold ? "τ " : "") + formatValue(value);
    return createSvgElement("text", { x: PLOT_LEFT - PLOT_PADDING, y: getY(value) + 4 }, [label]);
  };
  const createThresholdLine = () =>
    createSvgElement("path", { class: "threshold overthinking", d: `M${PLOT_LEFT} ${getY(threshold)}H${plotRight}` });

  const bandX = PLOT_LEFT + selectedStep * stepWidth;
  const points = scoredSteps.map((step) => [getX(step), getY(values[step])]).join(" ");
  curve.style.height = `${PLOT_BOTTOM + (trace.attended_steps.length > 1 ? MAX_ARC_DEPTH : 0) + PLOT_PADDING}px`;
  setChildren(curve, [
    createSvgElement("rect", { class: "band", x: bandX, width: Math.max(stepWidth, 2), height: PLOT_BOTTOM }),
    createSvgElement("path", { class: "axis", d: `M${PLOT_LEFT} 0V${PLOT_BOTTOM}H${plotRight}` }),
    ...[min, max].map(createTickLabel),
    ...(threshold == null ? [] : [createThresholdLine()]),
    createSvgElement("polyline", { class: "line0", points }),
    ...scoredSteps.map(createMarker),
    ...(trace.attended_steps[selectedStep] ?? []).filter((step) => step < selectedStep).map(createArc),
  ]);
}

function subtractMean(values) {
  const numbers = values.filter((value) => value != null);
  const mean = numbers.reduce((a, b) => a + b, 0) / numbers.length;
  return values.map((value) => (value == null ? null : value - mean));
}

// Entropy varies far more between layers than between steps, so `isRelative`, the default, subtracts each layer's mean.
function drawHeatmap(trace, isRelative) {
  getElement("heatmap").hidden = !trace.attention_entropy.length;
  if (!trace.attention_entropy.length) return;
  const layers = isRelative ? trace.attention_entropy.map(subtractMean) : trace.attention_entropy;
  const [min, max] = computeRange(layers.flat());
  const maxMagnitude = Math.max(-min, max) || 1;
  heatmapCanvas.width = trace.steps.length;
  heatmapCanvas.height = layers.length;
  const context = heatmapCanvas.getContext("2d");
  const positiveColor = getComputedStyle(heatmapCanvas).getPropertyValue("--orange");
  const negativeColor = getComputedStyle(heatmapCanvas).getPropertyValue("--blue");
  for (const [layerIndex, values] of layers.entries()) {
    for (const [step, value] of values.entries()) {
      context.fillStyle = `rgb(${value > 0 ? positiveColor : negativeColor} / ${Math.abs(value) / maxMagnitude})`;
      context.fillRect(step, layers.length - 1 - layerIndex, 1, 1);
    }
  }
  setChildren(getElement("layers"), [layers.length, 1].map((layer) => createElement("span", {}, [`layer ${layer}`])));
  getElement("heatmap-range").textContent =
    `Attention entropy, from ${formatValue(min)} ${min < 0 ? "(blue) " : ""}to ${formatValue(max)} nats (orange)`;
}

// Returns the index of the bin that contains `position`, of `binCount` equal bins from `start` to `end`.
function findBinIndex(position, start, end, binCount) {
  const index = Math.floor(((position - start) / (end - start)) * binCount);
  return Math.max(0, Math.min(binCount - 1, index));
}
