// Point and box colours. They match those of downloaded files: see pointserve/models/palette.py.

const UNLABELLED_COLOUR = [60, 60, 60];
const NO_INSTANCE_COLOUR = [150, 150, 150];

export function makeDistinctColour(index) {
  const [hue, value] = [((0.382 * index) % 1) * 6, 0.95 - 0.2 * (index % 2)];
  return [5, 3, 1].map((shift) => {
    const k = (shift + hue) % 6;
    return Math.round(255 * value * (1 - 0.7 * Math.max(0, Math.min(k, 4 - k, 1))));
  });
}

/** Return colours indexed by label + 1. The card's colours apply only to its own classes, not to a prompt's names. */
export function makeClassPalette(classes, card) {
  const usesCardClasses = JSON.stringify(classes.slice(0, card?.classes.length)) === JSON.stringify(card?.classes);
  return [UNLABELLED_COLOUR, ...classes.map((_, i) => (usesCardClasses && card.colours[i]) || makeDistinctColour(i))];
}

/** Return RGBA per point. `style` has `colourMode` (class, instance or file), `palette` and `hiddenLabels`. */
export function computePointColours({ indices, rgb }, result, style) {
  const colours = new Uint8Array(4 * indices.length);
  const byInstance = style.colourMode === "instance";
  const ids = style.colourMode === "file" ? null : byInstance ? result.instance_ids : result.labels;
  const lookupTable = Uint8Array.from(
    (byInstance ? [NO_INSTANCE_COLOUR, ...result.instances.map(({ id }) => makeDistinctColour(id))] : style.palette).flat(),
  );
  const source = ids ? lookupTable : rgb;
  for (let i = 0; i < indices.length; i++) {
    const sourceOffset = 3 * (ids ? ids[indices[i]] + 1 : i);
    for (let channel = 0; channel < 3; channel++) colours[4 * i + channel] = source[sourceOffset + channel];
    colours[4 * i + 3] = style.hiddenLabels.size && style.hiddenLabels.has(result.labels[indices[i]]) ? 0 : 255;
  }
  return colours;
}

/** Return line vertices for the 12 edges of each instance's box, skipping hidden classes. */
export function buildBoxLines({ view }, result, style) {
  const [offsets, colours] = [[], []];
  for (const { id, box, class: name } of result.instances) {
    const label = result.classes.indexOf(name);
    if (style.hiddenLabels.has(label)) continue;
    const getCorner = (bits) =>
      box.centre.map((coordinate, i) => {
        const addAxis = (sum, axis, k) => sum + (((bits >> k) & 1) - 0.5) * box.size[k] * axis[i];
        return view.stretch[i] * box.axes.reduce(addAxis, coordinate - view.centre[i]);
      });
    const colour = [...(style.colourMode === "class" ? style.palette[label + 1] : makeDistinctColour(id)), 255];
    for (let bits = 0; bits < 8; bits++) {
      for (const axisBit of [1, 2, 4].filter((bit) => !(bits & bit))) {
        offsets.push(...getCorner(bits), ...getCorner(bits | axisBit));
        colours.push(...colour, ...colour);
      }
    }
  }
  return { offsets: Float32Array.from(offsets), colours: Uint8Array.from(colours) };
}
