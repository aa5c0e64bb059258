// Displays a cloud and its result: the scene, legend, ranking, warnings and timings.

import { $, formatCount, createElement, setSelectOptions } from "./dom.js";
import { buildBoxLines, makeClassPalette, computePointColours } from "./colours.js";
import { Scene } from "./scene.js";

const scene = new Scene($("scene"));
let cloud, result, style;

export const canDraw = Boolean(scene.gl);

$("colour").onchange = $("boxes").onchange = updateColours;
$("size").oninput = () => {
  scene.pointSize = $("size").valueAsNumber;
  scene.redraw(true);
};
$("reset").onclick = () => {
  scene.orbit.resetView();
  scene.redraw();
};

/** Display `newCloud`, or clear the scene if it is null. */
export function showCloud(newCloud, settings = {}) {
  cloud = newCloud;
  $("tools").hidden = !cloud;
  scene.setVertexData("points", cloud ? { offsets: cloud.offsets } : undefined);
  scene.orbit.setOrientation(settings);
  if (cloud) {
    scene.orbit.resetView(Math.hypot(...cloud.view.size) / 2 || 1);
    const [shownCount, finiteCount] = [cloud.view.shown, cloud.finite_points];
    $("sample-size").textContent =
      shownCount < finiteCount ? `Showing ${formatCount(shownCount)} of ${formatCount(finiteCount)} points` : "";
    $("file-info").textContent = `${formatCount(cloud.points)} points: ${cloud.fields.slice(0, 12).join(", ")}`;
  }
  showResult(null);
}

/** Display `newResult`, or restore the file's colours if it is null. */
export function showResult(newResult, card) {
  result = newResult;
  style = { hiddenLabels: new Set(), palette: makeClassPalette(result?.classes ?? [], card) };
  $("result").hidden = !result;
  $("map-views").hidden = true;
  $("boxes-tool").hidden = !result?.instances;
  $("warnings").replaceChildren(...((result ?? cloud)?.warnings ?? []).map((text) => createElement("li", {}, text)));
  const colourModes = [result?.instances && "instance", result?.labels && "class", "file"].filter(Boolean);
  setSelectOptions($("colour"), colourModes, (mode) => `by ${mode}`);
  const isStreet = Boolean(result?.counts); // mostly uncountable classes, so its boxes are drawn over class colours
  $("colour").value = result?.instances?.length && !result.parts && !isStreet ? "instance" : colourModes.at(-2) ?? "file";
  if (result) {
    if (result.settings?.up || result.settings?.extrinsics) scene.orbit.setOrientation(result.settings);
    $("heading").textContent = [result.model, formatSummary()].filter(Boolean).join(": ");
    $("legend").replaceChildren(...createLegendItems());
    $("ranking").replaceChildren(...createRankingItems());
    const stages = Object.entries(result.timings_ms).map(([stage, ms]) => `${stage}\u00a0${ms.toFixed(ms < 10 ? 1 : 0)}`);
    $("timings").textContent = `Milliseconds: ${stages.join(", ")}`;
  }
  updateColours();
}

function formatSummary() {
  if (result.matches) return result.located ? "located" : `not located: ${result.reason}`;
  if (result.instances) return `${formatCount(result.instances.length)} found`;
  return result.category;
}

function updateColours() {
  style.colourMode = $("colour").value;
  $("legend").classList.toggle("plain", style.colourMode !== "class"); // its colours would match nothing in the scene
  if (cloud) scene.setVertexData("points", { colours: computePointColours(cloud, result, style) });
  scene.setVertexData("lines", result?.instances && $("boxes").checked ? buildBoxLines(cloud, result, style) : undefined);
}

function createRowCells(name, value) {
  return [createElement("span", {}, name), createElement("span", { className: "value" }, value)];
}

/** Counts include points that are not drawn. A prompt's part names are listed even with a count of 0. */
function createLegendItems() {
  if (!result.labels) return [];
  const counts = new Uint32Array(result.classes.length + 1);
  for (const label of result.labels) counts[label + 1]++;
  const labels = [...result.classes.keys()].sort((a, b) => counts[b + 1] - counts[a + 1]);
  const listedLabels = [...labels, -1].filter((label) => counts[label + 1] || (result.parts && label >= 0));
  return listedLabels.map((label) => {
    const name = result.classes[label] ?? "no label";
    const instanceCount = result.instances?.filter((instance) => instance.class === name).length;
    const checkbox = createElement("input", { type: "checkbox", checked: true });
    checkbox.style.setProperty("--colour", `rgb(${style.palette[label + 1]})`);
    checkbox.onchange = () => {
      style.hiddenLabels[checkbox.checked ? "delete" : "add"](label);
      updateColours();
    };
    const cells = createRowCells(instanceCount ? `${name} × ${instanceCount}` : name, formatCount(counts[label + 1]));
    return createElement("li", {}, createElement("label", {}, checkbox, ...cells));
  });
}

function createRankingItems() {
  return (result.top ?? result.matches ?? []).map((entry, rank) => {
    const position = entry.pose?.slice(0, 3).map((row) => row[3].toFixed(1).replace(/^-0.0$/, "0.0"));
    const name = `${rank + 1}. ${entry.class ?? entry.submap}${position ? ` at ${position.join(", ")}` : ""}`;
    return createElement("li", {}, ...createRowCells(name, entry.score.toFixed(2)));
  });
}
