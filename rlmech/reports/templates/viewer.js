// The list of traces, and the event handlers that link it to the step table and the charts.

const MAX_FILTER_VALUE_COUNT = 12;
const SUMMARY_FIELDS = ["risk", "advantage", "reasoning_score"];

const page = JSON.parse(getElement("page").textContent);
const traceScripts = document.querySelectorAll("script.trace");
const article = document.querySelector("article");
const entries = page.index.map((entry, index) => ({ ...entry, index, fields: new Map(Object.entries(entry.fields)) }));
const columns = [...new Set(entries.flatMap((entry) => [...entry.fields.keys()]))];
const filters = buildFilters();
const state = { entry: null, trace: null, step: 0, isDescending: page.sortColumn != null, series: null, color: null };

function parseTrace(entry) {
  return JSON.parse(traceScripts[entry.index].textContent);
}

function setOptions(select, names, selectedName) {
  setChildren(select, names.map((name) => new Option(name, name)));
  select.value = selectedName;
}

function compareValues(a, b) {
  const isText = typeof a === "string" || typeof b === "string";
  return isText ? String(a).localeCompare(b, "en", { numeric: true }) : a - b;
}

// Builds a filter for each step mark that occurs, and for each value of a categorical column.
function buildFilters() {
  const result = [{ label: "All traces", matches: () => true }];
  for (const mark of Object.keys(MARK_SYMBOLS)) {
    const matches = (entry) => entry.markCounts[mark];
    if (entries.some(matches)) result.push({ label: `With ${mark} steps`, matches });
  }
  for (const column of columns) {
    const values = [...new Set(entries.map((entry) => entry.fields.get(column)))].sort(compareValues);
    const isCategorical = values.every((value) => typeof value !== "number" || Number.isInteger(value));
    if (!isCategorical || values.length < 2 || values.length > MAX_FILTER_VALUE_COUNT || column === "row") continue;
    for (const value of values) {
      result.push({ label: `${column}: ${formatValue(value)}`, matches: (entry) => entry.fields.get(column) === value });
    }
  }
  return result;
}

function getSearchText(entry) {
  if (entry.searchText == null) {
    const { prompt, steps, fields } = parseTrace(entry);
    const textFields = Object.values(fields).filter((value) => typeof value === "string");
    entry.searchText = [prompt, steps.join(""), ...textFields].join("\n").toLowerCase();
  }
  return entry.searchText;
}

// Returns the entries that pass the filter, the range and the search, sorted by `column` with missing values last.
function selectEntries(column) {
  const query = getElement("search").value.toLowerCase();
  const min = getElement("minimum").valueAsNumber;
  const max = getElement("maximum").valueAsNumber;
  const getValue = (entry) => entry.fields.get(column);
  const compareEntries = (a, b) => {
    if (getValue(a) == null || getValue(b) == null) return (getValue(a) == null) - (getValue(b) == null);
    return (state.isDescending ? -1 : 1) * compareValues(getValue(a), getValue(b));
  };
  return entries
    .filter(filters[getElement("filter").selectedIndex].matches)
    .filter((entry) => (isNaN(min) || getValue(entry) >= min) && (isNaN(max) || getValue(entry) <= max))
    .filter((entry) => !query || getSearchText(entry).includes(query))
    .sort(compareEntries);
}

function createEntryButton(entry) {
  const markCounts = Object.entries(entry.markCounts).map(([mark, count]) =>
    createElement("span", { class: mark }, [` ${count}${MARK_SYMBOLS[mark]}`]));
  return createElement("button", { "data-index": entry.index }, [
    createElement("span", {}, [entry.prompt]),
    createElement("span", { class: "note" }),
    createElement("span", { class: "note" }, markCounts),
  ]);
}

function drawList() {
  const column = getElement("sort").value;
  const visibleEntries = selectEntries(column);
  for (const entry of visibleEntries) {
    entry.button ??= createEntryButton(entry);
    const names = new Set([column, SUMMARY_FIELDS.find((name) => entry.fields.has(name)) ?? column]);
    entry.button.children[1].textContent = [...names].map((name) => `${name} ${formatValue(entry.fields.get(name))}`).join(" · ");
  }
  setChildren(getElement("list"), visibleEntries.map((entry) => entry.button));
  getElement("list").scrollTop = 0;
  getElement("direction").textContent = state.isDescending ? "↓" : "↑";
  getElement("count").textContent = visibleEntries.length.toLocaleString("en");
  article.hidden = !visibleEntries.length;
  if (visibleEntries.length) openEntry(visibleEntries[0]);
}

function openEntry(entry) {
  state.entry?.button.removeAttribute("aria-current");
  entry.button.setAttribute("aria-current", "true");
  const trace = parseTrace(entry);
  Object.assign(state, { entry, trace, step: trace.steps.length - 1 });
  getElement("prompt").textContent = trace.prompt;
  getElement("notes").textContent = trace.notes.join("\n");
  const createField = ([name, value]) => createElement("span", {}, [`${name} `, createElement("b", {}, [formatValue(value)])]);
  setChildren(getElement("fields"), [...entry.fields].map(createField));

  const seriesNames = Object.keys(trace.step_series);
  const colorNames = [...new Set([...Object.keys(trace.token_series), ...seriesNames, "nothing"])];
  const seriesName = [state.series, REASONING_SCORE, ...seriesNames].find((name) => seriesNames.includes(name));
  const colorName = [state.color, PROBE_SCORE, ADVANTAGE, "nothing"].find((name) => colorNames.includes(name));
  setOptions(getElement("series"), seriesNames, seriesName);
  setOptions(getElement("color"), colorNames, colorName);
  getElement("charts").hidden = !seriesNames.length && colorNames.length === 1;
  getElement("mark-legend").hidden = !trace.marks.length;
  article.scrollTop = 0;
  drawTrace();
}

function drawTrace() {
  drawStepTable(state.trace, getElement("color").value, page.advantageScale);
  drawHeatmap(state.trace, getElement("relative").checked);
  selectStep(state.step);
}

function selectStep(step, shouldScroll = false) {
  state.step = step;
  const rows = getElement("steps").querySelectorAll("tr[data-step]");
  rows.forEach((row, rowStep) => {
    row.classList.toggle("current", rowStep === step && rows.length > 1);
    row.classList.toggle("attended", state.trace.attended_steps[step]?.includes(rowStep) ?? false);
  });
  drawCurve(state.trace, getElement("series").value, step);
  if (shouldScroll && rows[step]) {
    rows[step].style.scrollMarginTop = `${getElement("charts").offsetHeight}px`;
    rows[step].scrollIntoView({ block: "nearest" });
  }
}

function handleChartPointer({ type, currentTarget: chart, clientX, clientY }) {
  // Until the charts are pinned to the top of the article, scrolling would move them away from the pointer.
  const isPinned = getElement("charts").getBoundingClientRect().top <= article.getBoundingClientRect().top + 1;
  const bounds = chart.getBoundingClientRect();
  const plotLeft = bounds.left + (chart === curve ? PLOT_LEFT : 0);
  selectStep(findBinIndex(clientX, plotLeft, bounds.right, state.trace.steps.length), isPinned || type === "click");
  if (chart === curve) return;
  const entropy = state.trace.attention_entropy;
  const layerIndex = findBinIndex(clientY, bounds.bottom, bounds.top, entropy.length);
  chart.title = `layer ${layerIndex + 1}, step ${state.step}: ${formatValue(entropy[layerIndex][state.step])} nats`;
}

for (const id of ["search", "filter", "minimum", "maximum"]) getElement(id).oninput = drawList;
getElement("sort").oninput = () => {
  getElement("minimum").value = "";
  getElement("maximum").value = "";
  drawList();
};
getElement("direction").onclick = () => {
  state.isDescending = !state.isDescending;
  drawList();
};
for (const id of ["series", "color"]) {
  getElement(id).oninput = () => {
    state[id] = getElement(id).value;
    drawTrace();
  };
}
getElement("relative").oninput = drawTrace;
getElement("list").onclick = ({ target }) => {
  const button = target.closest("button");
  if (button) openEntry(entries[button.dataset.index]);
};
getElement("list").onkeydown = (event) => {
  const button = { ArrowDown: event.target.nextElementSibling, ArrowUp: event.target.previousElementSibling }[event.key];
  if (!button?.dataset.index) return;
  event.preventDefault();
  button.focus();
  button.click();
};
getElement("steps").onmousemove = ({ target }) => {
  const step = target.closest("tr")?.dataset.step;
  if (step != null && Number(step) !== state.step) selectStep(Number(step));
};
getElement("steps").onclick = ({ target }) => {
  const step = target.closest("[data-step]")?.dataset.step;
  if (step != null) selectStep(Number(step), true);
};
for (const chart of [curve, heatmapCanvas]) {
  chart.onmousemove = handleChartPointer;
  chart.onclick = handleChartPointer;
}
window.onresize = () => {
  if (state.trace) selectStep(state.step);
};

setChildren(getElement("filter"), filters.map(({ label }) => new Option(label)));
setOptions(getElement("sort"), columns, page.sortColumn ?? columns.find((name) => name === "row" || name === "training step"));
drawList();
