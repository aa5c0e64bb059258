// Entry point: loads dropped files, sends the requests and displays the results.

import * as api from "./api.js";
import { canDraw, showResult, showCloud } from "./display.js";
import { $, formatCount, setSelectOptions, saveBlob } from "./dom.js";
import * as form from "./form.js";
import { drawCloseUp, drawMapOverview } from "./map_view.js";

let viewerConfig, lastRequest, cloud, previousBestTask, decodeOptionsJson, abortController;
let modelListing = { models: [], limits: {} };
let files = [];
let isTaskUserSelected = false;

const isServed = (task) => modelListing.models.some((model) => model.task === task);

/** Run `operation` and display any error. Abort the previous operation, whose response could otherwise arrive last. */
async function runWithErrorDisplay(operation) {
  abortController?.abort();
  const { signal } = (abortController = new AbortController());
  $("error").hidden = true;
  document.body.ariaBusy = true;
  try {
    await operation(signal);
  } catch (error) {
    if (signal.aborted) return;
    const needsKey = error.status === 401;
    $("error").textContent = needsKey ? `This server needs ${$("key").value ? "another" : "an"} API key.` : error.message;
    $("error").hidden = false;
    if (needsKey) $("access").hidden = false;
  }
  if (signal.aborted) return;
  $("status").textContent = "";
  document.body.ariaBusy = false;
}

async function loadServerInfo(signal) {
  viewerConfig ??= await api.fetchJson("viewer/about.json", {}, { signal });
  $("formats").textContent = canDraw
    ? `${viewerConfig.suffixes.join(" ")}, or the images of a camera clip`
    : "This browser has no WebGL 2, so results are listed but not drawn.";
  modelListing = await api.fetchJson("v1/models", {}, { signal });
  setSelectOptions($("task"), Object.keys(viewerConfig.tasks).filter(isServed));
  form.updateFields(modelListing.models, files);
}

async function listMaps(signal) {
  const { maps } = await api.fetchJson("v1/maps", {}, { signal });
  setSelectOptions($("map"), maps.map((map) => map.name));
}

function selectTask(tasks) {
  const task = tasks.find(isServed);
  if (task) $("task").value = task;
  form.updateFields(modelListing.models, files);
}

async function loadCloud(signal) {
  const options = form.getDecodeOptions();
  if (cloud && decodeOptionsJson === JSON.stringify(options)) return;
  $("status").textContent = "Reading…";
  const isNewFile = !cloud;
  showCloud((cloud = null));
  cloud = await api.inspectFile(files[0], options, signal);
  decodeOptionsJson = JSON.stringify(options);
  const tasks = form.rankTasks(cloud);
  if (isNewFile && previousBestTask && previousBestTask !== tasks[0]) isTaskUserSelected = false; // the scene type changed
  if (!isTaskUserSelected) selectTask(tasks);
  previousBestTask = tasks[0];
  showCloud(cloud, cloud.assumed[tasks[0]] ?? cloud.declared);
}

async function runTask(signal) {
  if (!modelListing.models.length) await loadServerInfo(signal);
  if (form.isClip(files)) selectTask(["locate"]);
  else form.updateFields(modelListing.models, files);
  if ($("task").value === "locate") await listMaps(signal);
  if (!files.length) return;
  const byteCount = files.reduce((sum, file) => sum + file.size, 0);
  if (byteCount > modelListing.limits.bytes) {
    const limit = formatCount(modelListing.limits.bytes);
    throw new Error(`The upload is ${formatCount(byteCount)} bytes; the server's limit is ${limit}.`);
  }
  if (!form.isClip(files)) {
    if (files.length > 1) throw new Error("Drop one cloud at a time. The pointserve command accepts directories.");
    await loadCloud(signal);
  }
  showResult(null);
  const request = form.buildRequest(files);
  $("status").textContent = `Running ${request.task}…`;
  const result = await api.fetchJson(request.path, request.query, { body: request.body, signal });
  lastRequest = { ...request, result };
  showResult(result, modelListing.models.find((model) => model.name === result.model));
  setSelectOptions($("output"), request.task === "locate" ? ["json"] : viewerConfig.tasks[request.task].outputs);
  if (result.matches) await showMatches(request.map, result, signal);
}

async function showMatches(map, result, signal) {
  const positions = await api.fetchSubmapPositions(map, signal);
  $("map-views").hidden = !positions.length;
  $("close-up").hidden = !result.matches.length;
  if (positions.length) drawMapOverview($("map-overview"), map, positions, result);
  if (!result.matches.length) return;
  const submap = await api.fetchSubmapPoints(map, result.matches[0].submap, signal);
  const isMetricZUp = (result.settings.units ?? "m") === "m" && (result.settings.up ?? "z") === "z";
  drawCloseUp($("close-up"), submap, isMetricZUp ? cloud : null, result);
}

/** The server stores no result, so any format but JSON repeats the request. */
async function downloadResult(signal) {
  const output = $("output").value;
  const name = `${files.at(-1).name.replace(/\.[^.]*$/, "")}.${lastRequest.task}.${output}`;
  if (output === "json") return saveBlob(new Blob([JSON.stringify(lastRequest.result)]), name);
  $("status").textContent = `Writing ${output}…`;
  const { path, query, body } = lastRequest;
  const response = await api.sendRequest(path, { ...query, output }, { body, signal });
  saveBlob(await response.blob(), name);
}

function loadFiles(selectedFiles) {
  if (!selectedFiles.length) return;
  files = [...selectedFiles].sort((a, b) => a.name.localeCompare(b.name, "en", { numeric: true }));
  $("name").textContent = files.length > 1 ? `${files[0].name} to ${files.at(-1).name}` : files[0].name;
  $("file-info").textContent = files.length > 1 ? `${formatCount(files.length)} files` : "";
  $("file").value = ""; // otherwise selecting the same file again fires no change event
  $("hint").hidden = canDraw;
  $("run").disabled = false;
  showCloud((cloud = null));
  runWithErrorDisplay(runTask);
}

function onSubmit(id, operation) {
  $(id).onsubmit = (event) => {
    event.preventDefault();
    runWithErrorDisplay(operation);
  };
}

onSubmit("request", runTask);
onSubmit("save", downloadResult);
onSubmit("access", async (signal) => {
  api.setApiKey($("key").value);
  await loadServerInfo(signal);
  $("access").hidden = true;
  await runTask(signal);
});
$("request").oninput = form.updateOptionsSummary;
$("file").onchange = () => loadFiles($("file").files);
$("task").onchange = () => {
  isTaskUserSelected = true;
  runWithErrorDisplay(runTask);
};
document.ondragover = document.ondragleave = document.ondrop = (event) => {
  if (!event.dataTransfer.types.includes("Files")) return;
  event.preventDefault();
  document.body.classList.toggle("dropping", event.type === "dragover");
  if (event.type === "drop") loadFiles(event.dataTransfer.files);
};
runWithErrorDisplay(runTask);
