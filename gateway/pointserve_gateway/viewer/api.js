// REST client. Paths are relative, so the page also works under a proxy's path prefix.

let apiKey = ""; // never persisted

export function setApiKey(value) {
  apiKey = value.trim();
}

export async function sendRequest(path, query = {}, { body, signal } = {}) {
  const headers = new Headers(apiKey ? { Authorization: `Bearer ${apiKey}` } : {});
  const request = { method: body ? "POST" : "GET", headers, body, signal };
  const response = await fetch(`${path}?${new URLSearchParams(query)}`, request).catch((error) => {
    throw signal?.aborted ? error : new Error("The server did not respond, or the file could not be read.");
  });
  if (response.ok) return response;
  const problem = await response.json().catch(() => ({ detail: `The server returned status ${response.status}.` }));
  throw Object.assign(new Error(problem.detail), { status: response.status });
}

export const fetchJson = async (...request) => (await sendRequest(...request)).json();
export const getMapPath = (map) => `v1/maps/${encodeURIComponent(map)}`;

/** Inspect `file`, and return its metadata with a sample of its points. sample.py defines the binary layout. */
export async function inspectFile(file, query, signal) {
  const viewQuery = { ...query, filename: file.name, output: "view" };
  const response = await sendRequest("v1/inspect", viewQuery, { body: file, signal });
  const buffer = await response.arrayBuffer();
  const dataOffset = 4 + new DataView(buffer).getUint32(0, true);
  const metadata = JSON.parse(new TextDecoder().decode(buffer.slice(4, dataOffset)));
  const { shown } = metadata.view;
  return {
    ...metadata,
    indices: new Uint32Array(buffer, dataOffset, shown),
    offsets: new Float32Array(buffer, dataOffset + 4 * shown, 3 * shown),
    rgb: new Uint8Array(buffer, dataOffset + 16 * shown, 3 * shown),
  };
}

export async function fetchSubmapPositions(map, signal) {
  const positions = [];
  for (let after = 0; after !== null; ) {
    const page = await fetchJson(`${getMapPath(map)}/submaps`, { after }, { signal });
    for (const submap of page.submaps) positions.push(submap.position);
    after = page.next;
  }
  return positions;
}

/** Return the submap's points in the map frame, as interleaved x, y and z. */
export async function fetchSubmapPoints(map, id, signal) {
  const path = `${getMapPath(map)}/submaps/${encodeURIComponent(id)}`;
  const buffer = await (await sendRequest(path, { output: "npy", frame: "map" }, { signal })).arrayBuffer();
  const dataOffset = 10 + new DataView(buffer).getUint16(8, true);
  return new Float64Array(buffer, dataOffset);
}
