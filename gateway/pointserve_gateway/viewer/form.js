// Builds the request from the side panel's form.

import { getMapPath } from "./api.js";
import { $, setSelectOptions } from "./dom.js";

const IMAGE_SUFFIX_PATTERN = /\.(jpe?g|png|bmp|pgm|ppm|tiff?|webp)$/i;
const DECODE_OPTION_NAMES = ["columns", "topic"];

export const isClip = (files) => files.length > 0 && files.every((file) => IMAGE_SUFFIX_PATTERN.test(file.name));

/** Show the fields and models of the selected task. */
export function updateFields(models, files) {
  const task = $("task").value;
  for (const label of document.querySelectorAll("[data-for]")) {
    label.hidden = label.dataset.for === "clip" ? !isClip(files) : label.dataset.for !== task;
    label.lastElementChild.disabled = label.hidden;
  }
  const names = models.filter((model) => model.task === task).map((model) => model.name);
  setSelectOptions($("model"), ["", ...names], (name) => name || "default");
  updateOptionsSummary();
}

/** List the options that are set in the collapsed section's summary, since they also apply to the next file. */
export function updateOptionsSummary() {
  const activeFields = [...document.querySelectorAll("details :is(input, select)")].filter((field) => field.value.trim());
  const names = activeFields.map((field) => field.name || field.id);
  $("active-options").textContent = names.length ? `: ${names.join(", ")}` : "";
}

export function getOptions() {
  const entries = [...new FormData($("request")), ...new URLSearchParams($("others").value)];
  const options = Object.fromEntries(entries.map(([name, value]) => [name.trim(), value.trim()]).filter(([, v]) => v));
  if (options.prompt) delete options.category;
  return options;
}

/** Return the options that affect which points are decoded, or how they are drawn. */
export function getDecodeOptions() {
  const affectsDecoding = ([name, value]) =>
    DECODE_OPTION_NAMES.includes(name) || (name === "units" && value === "degrees");
  return Object.fromEntries(Object.entries(getOptions()).filter(affectsDecoding));
}

export function buildRequest(files) {
  const [task, map] = [$("task").value, $("map").value];
  if (isClip(files) && task !== "locate") throw new Error("Images can only be located in a map.");
  if (task === "locate" && !map) throw new Error("There is no map yet. Build one with: pointserve map build NAME DRIVE");
  const path = task === "locate" ? `${getMapPath(map)}/locate` : `v1/${task}`;
  if (!isClip(files)) return { task, map, path, body: files[0], query: { ...getOptions(), filename: files[0].name } };
  const body = new FormData();
  for (const file of files) body.append("images", file);
  return { task, map, path, body, query: getOptions() };
}

/** Return the tasks that match the inspected cloud's scene type, best first. */
export function rankTasks({ assumed, faces, view, scene_type: sceneType }) {
  const width = Math.max(...view.size);
  const mayBeIndoor = !assumed.instances.error && sceneType !== "street";
  const isOutdoor = assumed.segment.sensor_height > 0.3 || width > (mayBeIndoor ? 30 : 10);
  const isIndoor = mayBeIndoor && (assumed.instances.units !== "m" || width > 2.2);
  if (isIndoor && (assumed.instances.units !== "m" || !isOutdoor)) return ["instances"];
  return isOutdoor && !faces ? ["segment"] : ["parts", "classify"];
}
