// Top-down map views: an overview of all submaps and matches, and a close-up of the best match.

const MAP_COLOUR = "#77829a";
const LOCATED_COLOUR = "#56d364";
const UNVERIFIED_COLOUR = "#e3b341";
const QUERY_COLOUR = "#6aa9ff";
const CLOSE_UP_RADIUS_M = 50; // from the sensor to the canvas edge

const getPoseColumn = ({ pose }, i) => [pose[0][i], pose[1][i], pose[2][i]];

/** Return a function from map coordinates to a z-up frame. The up axis is that of the match's pose. */
function makeZUpTransform(match) {
  const up = match ? getPoseColumn(match, 2) : [0, 0, 1];
  const axis = up.findIndex((value) => Math.abs(value) === Math.max(...up.map(Math.abs)));
  const sign = Math.sign(up[axis]);
  return (point) => [point[(axis + 1) % 3], sign * point[(axis + 2) % 3], sign * point[axis]];
}

class MapCanvas {
  constructor(canvas, title, centre, radiusM) {
    const sizePx = canvas.clientWidth;
    canvas.width = canvas.height = sizePx * devicePixelRatio;
    Object.assign(this, { context: canvas.getContext("2d"), sizePx, centre, scale: sizePx / 2 / radiusM });
    this.context.scale(devicePixelRatio, devicePixelRatio);
    this.context.font = "12px system-ui, sans-serif";
    this.context.fillStyle = "#e6e9ef";
    this.context.fillText(title, 8, 16, sizePx - 16);
    const scaleBarM = 10 ** Math.floor(Math.log10(radiusM));
    this.context.fillRect(8, sizePx - 10, scaleBarM * this.scale, 2);
    this.context.fillText(scaleBarM < 1000 ? `${scaleBarM} m` : `${scaleBarM / 1000} km`, 8, sizePx - 15);
  }

  toPixel(x, y) {
    return [this.sizePx / 2 + (x - this.centre[0]) * this.scale, this.sizePx / 2 - (y - this.centre[1]) * this.scale];
  }

  drawPoint(x, y, size, colour) {
    const [left, top] = this.toPixel(x, y);
    this.context.fillStyle = colour;
    this.context.fillRect(left - size / 2, top - size / 2, size, size);
  }

  /** Draw an arrowhead along the sensor's x axis. */
  drawArrow(match, toZUp, text, colour) {
    const { context } = this;
    const [x, y] = toZUp(getPoseColumn(match, 0));
    context.save();
    context.translate(...this.toPixel(...toZUp(getPoseColumn(match, 3))));
    context.fillStyle = colour;
    context.fillText(text, 9, -7);
    context.rotate(-Math.atan2(y, x));
    context.fill(new Path2D("M10 0 L-6 6 L-3 0 L-6 -6Z"));
    context.restore();
  }
}

export function drawMapOverview(canvas, name, positions, { matches, located }) {
  const toZUp = makeZUpTransform(matches[0]);
  const points = [...positions, ...matches.map((match) => getPoseColumn(match, 3))].map(toZUp);
  const [low, high] = [Math.min, Math.max].map((reducer) =>
    [0, 1].map((axis) => points.reduce((bound, position) => reducer(bound, position[axis]), points[0][axis])),
  );
  const radiusM = Math.max(high[0] - low[0], high[1] - low[1], 30) * 0.62;
  const mapCanvas = new MapCanvas(canvas, name, [(low[0] + high[0]) / 2, (low[1] + high[1]) / 2], radiusM);
  for (const [x, y] of positions.map(toZUp)) mapCanvas.drawPoint(x, y, 3, MAP_COLOUR);
  const matchPixels = matches.map((match) => mapCanvas.toPixel(...toZUp(getPoseColumn(match, 3))));
  for (const [rank, [x, y]] of [...matchPixels.entries()].reverse()) {
    const isOccluded = matchPixels.slice(0, rank).some((better) => Math.hypot(better[0] - x, better[1] - y) < 10);
    const colour = located && !rank ? LOCATED_COLOUR : UNVERIFIED_COLOUR;
    if (!isOccluded) mapCanvas.drawArrow(matches[rank], toZUp, rank + 1, colour);
  }
}

/** Draw only points within 1 m of the sensor's height, since the ground would cover everything else. */
export function drawCloseUp(canvas, submap, cloud, { matches: [best], located }) {
  const toZUp = makeZUpTransform(best);
  const sensor = toZUp(getPoseColumn(best, 3));
  const mapCanvas = new MapCanvas(canvas, best.submap, sensor, CLOSE_UP_RADIUS_M);
  const drawIfInSlice = ([x, y, z], colour) => Math.abs(z - sensor[2]) < 1 && mapCanvas.drawPoint(x, y, 1, colour);
  for (let i = 0; i < submap.length; i += 3) drawIfInSlice(toZUp(submap.subarray(i, i + 3)), MAP_COLOUR);
  for (let i = 0; i < Math.min(cloud?.offsets.length ?? 0, 60_000); i += 3) {
    const [x, y, z] = cloud.view.centre.map((coordinate, axis) => coordinate + cloud.offsets[i + axis]);
    drawIfInSlice(toZUp(best.pose.map((row) => row[0] * x + row[1] * y + row[2] * z + row[3])), QUERY_COLOUR);
  }
  mapCanvas.drawArrow(best, toZUp, "", located ? LOCATED_COLOUR : UNVERIFIED_COLOUR);
}
