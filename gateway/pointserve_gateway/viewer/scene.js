// Renders points and boxes with WebGL. While the camera moves, a point budget limits the frame time.

import { OrbitCamera } from "./orbit.js";
import { EYE_DOME_SHADERS, GEOMETRY_SHADERS, linkProgram } from "./shaders.js";

const TARGET_FRAME_MS = 30; // while the camera moves
const IDLE_DELAY_MS = 200; // after this long without movement, every point is drawn
const MIN_POINT_BUDGET = 30_000;
const EMPTY_VERTEX_DATA = { offsets: new Float32Array(), colours: new Uint8Array() };

export class Scene {
  constructor(canvas) {
    this.canvas = canvas;
    this.orbit = new OrbitCamera(canvas, () => this.redraw(true));
    this.vertexData = { points: EMPTY_VERTEX_DATA, lines: EMPTY_VERTEX_DATA };
    this.pointSize = 1;
    this.pointBudget = 300_000;
    this.gl = canvas.getContext("webgl2", { antialias: false, depth: false });
    if (!this.gl) return;
    this.initializeGl();
    canvas.addEventListener("webglcontextlost", (event) => event.preventDefault());
    canvas.addEventListener("webglcontextrestored", () => this.initializeGl());
    new ResizeObserver(() => this.resize()).observe(canvas);
  }

  initializeGl() {
    const { gl } = this;
    [this.geometryProgram, this.eyeDomeProgram] = [linkProgram(gl, GEOMETRY_SHADERS), linkProgram(gl, EYE_DOME_SHADERS)];
    this.framebuffer = gl.createFramebuffer();
    this.textures = [gl.createTexture(), gl.createTexture()];
    this.buffers = { points: this.makeBuffers(), lines: this.makeBuffers() };
    for (const [name, data] of Object.entries(this.vertexData)) this.setVertexData(name, data);
    this.resize();
  }

  makeBuffers() {
    const { gl } = this;
    const buffers = { vertexArray: gl.createVertexArray(), offsets: gl.createBuffer(), colours: gl.createBuffer() };
    gl.bindVertexArray(buffers.vertexArray);
    [[buffers.offsets, 3, gl.FLOAT], [buffers.colours, 4, gl.UNSIGNED_BYTE]].forEach(([buffer, width, type], i) => {
      gl.bindBuffer(gl.ARRAY_BUFFER, buffer);
      gl.enableVertexAttribArray(i);
      gl.vertexAttribPointer(i, width, type, true, 0, 0);
    });
    return buffers;
  }

  resize() {
    const { gl, canvas } = this;
    canvas.width = Math.max(1, canvas.clientWidth * devicePixelRatio);
    canvas.height = Math.max(1, canvas.clientHeight * devicePixelRatio);
    gl.viewport(0, 0, canvas.width, canvas.height);
    gl.bindFramebuffer(gl.FRAMEBUFFER, this.framebuffer);
    [
      [gl.COLOR_ATTACHMENT0, gl.RGBA8, gl.RGBA, gl.UNSIGNED_BYTE],
      [gl.DEPTH_ATTACHMENT, gl.DEPTH_COMPONENT24, gl.DEPTH_COMPONENT, gl.UNSIGNED_INT],
    ].forEach(([attachment, internalFormat, format, type], i) => {
      gl.activeTexture(gl.TEXTURE0 + i);
      gl.bindTexture(gl.TEXTURE_2D, this.textures[i]);
      gl.texImage2D(gl.TEXTURE_2D, 0, internalFormat, canvas.width, canvas.height, 0, format, type, null);
      gl.texParameteri(gl.TEXTURE_2D, gl.TEXTURE_MIN_FILTER, gl.NEAREST);
      gl.texParameteri(gl.TEXTURE_2D, gl.TEXTURE_MAG_FILTER, gl.NEAREST);
      gl.framebufferTexture2D(gl.FRAMEBUFFER, attachment, gl.TEXTURE_2D, this.textures[i], 0);
    });
    this.redraw();
  }

  /** Replace the offsets or the RGBA colours of "points" or "lines". An alpha of 0 hides a vertex. */
  setVertexData(name, attributes = EMPTY_VERTEX_DATA) {
    const { gl } = this;
    this.vertexData[name] = { ...this.vertexData[name], ...attributes };
    if (!gl) return;
    for (const [attribute, values] of Object.entries(attributes)) {
      gl.bindBuffer(gl.ARRAY_BUFFER, this.buffers[name][attribute]);
      gl.bufferData(gl.ARRAY_BUFFER, values, gl.STATIC_DRAW);
    }
    this.redraw();
  }

  redraw(isMoving = false) {
    if (!this.gl) return;
    clearTimeout(this.idleTimer);
    this.isMoving = isMoving;
    this.frameRequest ??= requestAnimationFrame((start) => {
      const pointCount = this.vertexData.points.offsets.length / 3;
      this.frameRequest = null;
      this.draw(this.isMoving ? Math.min(pointCount, Math.round(this.pointBudget)) : pointCount);
      if (!this.isMoving || pointCount <= MIN_POINT_BUDGET) return;
      if (pointCount > this.pointBudget) this.idleTimer = setTimeout(() => this.redraw(), IDLE_DELAY_MS);
      requestAnimationFrame((end) => {
        const factor = Math.min(Math.max(TARGET_FRAME_MS / (end - start), 0.5), 1.2);
        this.pointBudget = Math.min(Math.max(this.pointBudget * factor, MIN_POINT_BUDGET), 2 * pointCount);
      });
    });
  }

  draw(pointCount) {
    const { gl, orbit } = this;
    const pointSizePx = this.pointSize * devicePixelRatio;
    const spacing = Math.min(Math.max(orbit.getShortSidePx() / Math.sqrt(pointCount || 1), 1.5), 7);
    gl.bindFramebuffer(gl.FRAMEBUFFER, this.framebuffer);
    gl.enable(gl.DEPTH_TEST);
    gl.clearColor(16 / 255, 19 / 255, 24 / 255, 1);
    gl.clear(gl.COLOR_BUFFER_BIT | gl.DEPTH_BUFFER_BIT);
    gl.useProgram(this.geometryProgram);
    gl.uniformMatrix4fv(gl.getUniformLocation(this.geometryProgram, "matrix"), true, orbit.getViewProjection());
    const sizeLocation = gl.getUniformLocation(this.geometryProgram, "size");
    gl.uniform2f(sizeLocation, pointSizePx * spacing * 2.9 * orbit.radius, Math.max(1, pointSizePx));
    gl.bindVertexArray(this.buffers.points.vertexArray);
    gl.drawArrays(gl.POINTS, 0, pointCount);
    gl.disable(gl.DEPTH_TEST); // boxes show through a room's walls
    gl.bindVertexArray(this.buffers.lines.vertexArray);
    gl.drawArrays(gl.LINES, 0, this.vertexData.lines.offsets.length / 3);

    gl.bindFramebuffer(gl.FRAMEBUFFER, null);
    gl.bindVertexArray(null);
    gl.useProgram(this.eyeDomeProgram);
    gl.uniform1i(gl.getUniformLocation(this.eyeDomeProgram, "depths"), 1);
    gl.drawArrays(gl.TRIANGLES, 0, 3);
    this.canvas.dataset.drawn = pointCount;
  }
}
