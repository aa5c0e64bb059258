// An orbit camera with z up. Drag rotates, right-drag or Shift-drag pans, and the wheel or a pinch zooms.

const FOCAL_LENGTH = 2.4; // 1 / tan of half the field of view
const TO_Z_UP = {
  z: [1, 0, 0, 0, 1, 0, 0, 0, 1],
  "-z": [1, 0, 0, 0, -1, 0, 0, 0, -1],
  y: [1, 0, 0, 0, 0, -1, 0, 1, 0],
  "-y": [1, 0, 0, 0, 0, 1, 0, -1, 0],
  x: [0, 0, -1, 0, 1, 0, 1, 0, 0],
  "-x": [0, 0, 1, 0, 1, 0, -1, 0, 0],
};
const dot = (a, b) => a[0] * b[0] + a[1] * b[1] + a[2] * b[2];

export class OrbitCamera {
  constructor(canvas, onMove) {
    this.canvas = canvas;
    this.setOrientation({});
    this.resetView(1);
    const pointers = new Map();
    canvas.onpointerdown = (event) => {
      canvas.setPointerCapture(event.pointerId);
      pointers.set(event.pointerId, event);
    };
    canvas.onpointerup = canvas.onpointercancel = (event) => pointers.delete(event.pointerId);
    canvas.onpointermove = (event) => {
      const previous = pointers.get(event.pointerId);
      if (!previous) return;
      const other = [...pointers.values()].find((pointer) => pointer !== previous);
      this.handleDrag(previous, event, other);
      pointers.set(event.pointerId, event);
      onMove();
    };
    canvas.onwheel = (event) => {
      event.preventDefault();
      this.zoom(Math.exp((event.deltaY * (event.deltaMode ? 30 : 1)) / 700));
      onMove();
    };
    canvas.oncontextmenu = (event) => event.preventDefault();
  }

  /** Rotate the cloud to z-up, using `extrinsics` or `up` from a result's settings. */
  setOrientation({ up, extrinsics }) {
    this.rotation = extrinsics ? extrinsics.filter((_, i) => i % 4 < 3) : TO_Z_UP[up ?? "z"];
  }

  resetView(radius = this.radius) {
    Object.assign(this, { radius, distance: 2.9 * radius, yaw: -2.2, pitch: 0.65, target: [0, 0, 0] });
  }

  zoom(factor) {
    this.distance = Math.min(Math.max(this.distance * factor, this.radius / 2000), this.radius * 200);
  }

  handleDrag(from, to, other) {
    const [dx, dy] = [to.clientX - from.clientX, to.clientY - from.clientY];
    if (other) {
      const getPinchDistance = (pointer) =>
        Math.hypot(pointer.clientX - other.clientX, pointer.clientY - other.clientY) || 1;
      this.zoom(getPinchDistance(from) / getPinchDistance(to));
    }
    if (other || to.shiftKey || to.buttons > 1) {
      const [right, up] = this.getAxes();
      const unitsPerPixel = ((other ? 1 : 2) * this.distance) / FOCAL_LENGTH / this.getShortSidePx();
      this.target = this.target.map((value, i) => value + (up[i] * dy - right[i] * dx) * unitsPerPixel);
    } else {
      this.yaw -= dx / 200;
      this.pitch = Math.min(Math.max(this.pitch + dy / 200, -Math.PI / 2), Math.PI / 2);
    }
  }

  getShortSidePx() {
    return Math.min(this.canvas.clientWidth, this.canvas.clientHeight);
  }

  /** Return the camera's right, up and backward axes. */
  getAxes() {
    const [cosYaw, sinYaw] = [Math.cos(this.yaw), Math.sin(this.yaw)];
    const [cosPitch, sinPitch] = [Math.cos(this.pitch), Math.sin(this.pitch)];
    return [
      [-sinYaw, cosYaw, 0],
      [-cosYaw * sinPitch, -sinYaw * sinPitch, cosPitch],
      [cosYaw * cosPitch, sinYaw * cosPitch, sinPitch],
    ];
  }

  /** Return the row-major matrix from the cloud's offsets to clip space, with an infinite far plane. */
  getViewProjection() {
    const columns = [0, 1, 2].map((i) => [this.rotation[i], this.rotation[i + 3], this.rotation[i + 6]]);
    const [x, y, z] = this.getAxes().map((axis) => [
      ...columns.map((column) => dot(axis, column)),
      -dot(axis, this.target),
    ]);
    const depth = [-z[0], -z[1], -z[2], this.distance - z[3]];
    const scaleRow = (row, sizePx) => row.map((value) => (value * FOCAL_LENGTH * this.getShortSidePx()) / sizePx);
    const near = this.distance / 50;
    return [
      ...scaleRow(x, this.canvas.clientWidth),
      ...scaleRow(y, this.canvas.clientHeight),
      ...depth.with(3, depth[3] - 2 * near),
      ...depth,
    ];
  }
}
