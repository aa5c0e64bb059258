// DOM helpers. Text is inserted only as text nodes, so a file name, prompt or message cannot inject markup.

export const $ = (id) => document.getElementById(id);
export const formatCount = (number) => number.toLocaleString("en");

export function createElement(tag, properties, ...children) {
  const node = Object.assign(document.createElement(tag), properties);
  node.append(...children);
  return node;
}

/** Replace the options of `select`, keeping the current selection if it is among `values`. */
export function setSelectOptions(select, values, formatLabel = (value) => value) {
  const selected = select.value;
  select.replaceChildren(...values.map((value) => new Option(formatLabel(value), value)));
  if (values.includes(selected)) select.value = selected;
}

export function saveBlob(blob, name) {
  const link = createElement("a", { href: URL.createObjectURL(blob), download: name });
  link.click();
  setTimeout(() => URL.revokeObjectURL(link.href), 60_000);
}
