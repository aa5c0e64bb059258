// Points and lines are rendered to a texture. A second pass applies eye-dome lighting from the depth buffer.

export const GEOMETRY_SHADERS = [
  `#version 300 es
  layout(location = 0) in vec3 offset;
  layout(location = 1) in vec4 colour;
  uniform mat4 matrix;
  uniform vec2 size; // point size in pixels: at depth 1, and the minimum
  out vec3 vertexColour;
  void main() {
    gl_Position = colour.a > 0.0 ? matrix * vec4(offset, 1) : vec4(2, 2, 2, 1);
    gl_PointSize = clamp(size.x / gl_Position.w, size.y, 8.0 * size.y);
    vertexColour = colour.rgb;
  }`,
  `#version 300 es
  precision mediump float;
  in vec3 vertexColour;
  out vec4 pixel;
  void main() { pixel = vec4(vertexColour, 1); }`,
];

export const EYE_DOME_SHADERS = [
  `#version 300 es
  void main() { gl_Position = vec4(gl_VertexID == 1 ? 3 : -1, gl_VertexID == 2 ? 3 : -1, 0, 1); }`,
  `#version 300 es
  precision highp float;
  uniform sampler2D colours;
  uniform highp sampler2D depths;
  out vec4 pixel;
  float getInverseDepth(int x, int y) {
    ivec2 texel = clamp(ivec2(gl_FragCoord.xy) + ivec2(x, y), ivec2(0), textureSize(depths, 0) - 1);
    return 1.0 - texelFetch(depths, texel, 0).r;
  }
  void main() {
    float centre = getInverseDepth(0, 0);
    vec4 neighbours = vec4(getInverseDepth(2, 0), getInverseDepth(-2, 0), getInverseDepth(0, 2), getInverseDepth(0, -2));
    float occlusion = dot(clamp(neighbours / max(centre, 1e-9) - 1.0, 0.0, 0.012), vec4(centre > 0.0 ? 14.0 : 0.0));
    pixel = vec4(texelFetch(colours, ivec2(gl_FragCoord.xy), 0).rgb * (1.0 - occlusion), 1);
  }`,
];

export function linkProgram(gl, sources) {
  const program = gl.createProgram();
  [gl.VERTEX_SHADER, gl.FRAGMENT_SHADER].forEach((shaderType, i) => {
    const shader = gl.createShader(shaderType);
    gl.shaderSource(shader, sources[i]);
    gl.compileShader(shader);
    gl.attachShader(program, shader);
  });
  gl.linkProgram(program);
  return program;
}
