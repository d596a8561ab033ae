// DOM helpers, and the table of a trace's steps. Text enters the page only as text nodes.

const MARK_SYMBOLS = { shallow: "▼", overthinking: "▲" };
const REASONING_SCORE = "Reasoning Score";
const ADVANTAGE = "Advantage";
const PROBE_SCORE = "Probe score";

const getElement = (id) => document.getElementById(id);

function populateElement(element, attributes, children) {
  for (const [name, value] of Object.entries(attributes)) {
    if (value != null) element.setAttribute(name, value);
  }
  for (const child of children) element.append(child);
  return element;
}

function createElement(tag, attributes = {}, children = []) {
  return populateElement(document.createElement(tag), attributes, children);
}

// Appends in a loop, since spreading a long `children` array into one call can overflow the stack.
function setChildren(element, children) {
  element.replaceChildren();
  populateElement(element, {}, children);
}

function formatValue(value) {
  if (value == null) return "–";
  const isFractional = typeof value === "number" && !Number.isInteger(value);
  return String(isFractional ? Number(value.toPrecision(3)) : value);
}

// Returns [minimum, maximum] of the non-null `values`.
function computeRange(values) {
  const numbers = values.filter((value) => value != null);
  if (!numbers.length) return [0, 0];
  return [numbers.reduce((a, b) => Math.min(a, b)), numbers.reduce((a, b) => Math.max(a, b))];
}

// Advantages use `advantageScale` on the whole page, and probabilities use [0, 1]. Other series use their own range.
function createColorScale(seriesName, values, advantageScale) {
  const formatColor = (hue, intensity) => `rgb(var(--${hue}) / ${(0.5 * Math.min(Math.abs(intensity), 1)).toFixed(2)})`;
  if (seriesName === ADVANTAGE) {
    const getColor = (value) => formatColor(value > 0 ? "blue" : "orange", value / advantageScale);
    return { min: -advantageScale, max: advantageScale, getColor };
  }
  const [min, max] = seriesName === PROBE_SCORE ? [0, 1] : computeRange(values);
  const hue = seriesName === PROBE_SCORE ? "orange" : "blue";
  return { min, max, getColor: (value) => formatColor(hue, (value - min) / (max - min || 1)) };
}

// Splits each step's trimmed text wherever its token or its span changes. Offsets count code points, as in Python.
function splitIntoSegments(trace, seriesName) {
  const tokenValues = trace.token_series[seriesName];
  const tokenByOffset = tokenValues ? trace.tokens.flatMap((text, token) => Array.from(text, () => token)) : [];
  const labelByOffset = [];
  for (const [start, end, label] of trace.spans) {
    for (let offset = start; offset < end; offset++) labelByOffset[offset] = label;
  }
  let responseOffset = 0;
  return trace.steps.map((text, step) => {
    const trimmedStart = text.length - text.trimStart().length;
    const trimmedEnd = text.trimEnd().length;
    const segments = [];
    let codeUnitIndex = 0;
    for (const character of text) {
      if (codeUnitIndex >= trimmedStart && codeUnitIndex < trimmedEnd) {
        const token = tokenByOffset[responseOffset];
        const label = labelByOffset[responseOffset];
        const lastSegment = segments.at(-1);
        if (lastSegment && lastSegment.token === token && lastSegment.label === label) {
          lastSegment.text += character;
        } else {
          const value = tokenValues ? tokenValues[token] : trace.step_series[seriesName]?.[step];
          segments.push({ text: character, token, label, value });
        }
      }
      codeUnitIndex += character.length;
      responseOffset += 1;
    }
    return segments;
  });
}

function drawColorLegend(scale) {
  if (!scale) return setChildren(getElement("scale"), []);
  const stops = [scale.min, (scale.min + scale.max) / 2, scale.max].map(scale.getColor);
  const gradient = createElement("i", { style: `background: linear-gradient(90deg, ${stops})` });
  setChildren(getElement("scale"), [formatValue(scale.min), gradient, formatValue(scale.max)]);
}

// Draws a table row per step, with the text colored by the series `seriesName`.
function drawStepTable(trace, seriesName, advantageScale) {
  const values = trace.token_series[seriesName] ?? trace.step_series[seriesName];
  const scale = values && createColorScale(seriesName, values, advantageScale);
  drawColorLegend(scale);

  const createSegment = ({ text, label, value }) =>
    createElement("span", {
      class: label == null ? null : "span",
      style: value == null ? null : `background: ${scale.getColor(value)}`,
      title: [value != null && `${seriesName} ${formatValue(value)}`, label].filter(Boolean).join(", ") || null,
    }, [text]);
  const formatStepLabel = (step) => `${step}${MARK_SYMBOLS[trace.marks[step]] ?? ""}`;
  const createAttentionLinks = (step) =>
    trace.attended_steps[step].map((attendedStep, rank) =>
      createElement("button", {
        class: trace.marks[attendedStep] ?? "note",
        title: `attention ${formatValue(trace.attended_weights[step]?.[rank])}`,
        "data-step": attendedStep,
      }, [formatStepLabel(attendedStep)]));

  const hasAttention = trace.attended_steps.length > 1;
  const titles = ["Step", "Text", ...Object.keys(trace.step_series), ...(hasAttention ? ["Attends to"] : [])];
  const header = createElement("tr", {}, titles.map((title) => createElement("th", {}, [title])));
  const rows = splitIntoSegments(trace, seriesName).map((segments, step) =>
    createElement("tr", { "data-step": step }, [
      createElement("td", { class: trace.marks[step] ?? "note", title: trace.marks[step] }, [formatStepLabel(step)]),
      createElement("td", { class: "text" }, segments.map(createSegment)),
      ...Object.values(trace.step_series).map((series) => createElement("td", {}, [formatValue(series[step])])),
      ...(hasAttention ? [createElement("td", {}, createAttentionLinks(step))] : []),
    ]));
  setChildren(getElement("steps"), [header, ...rows]);
}
