// Elements and figures. Children are nodes or strings, and a string is always text.

export const $ = (id) => document.getElementById(id);

function fill(node, attributes, children) {
  for (const [name, value] of Object.entries(attributes)) node.setAttribute(name, value);
  node.append(...children);
  return node;
}

export const html = (tag, attributes, ...children) => fill(document.createElement(tag), attributes, children);
export const svg = (tag, attributes, ...children) =>
  fill(document.createElementNS("http://www.w3.org/2000/svg", tag), attributes, children);

/** Text that has not changed is left alone, so it stays selected, and a screen reader does not repeat it. */
export function setText(node, text) {
  if (node.textContent !== text) node.textContent = text;
}

/** A bar over a part of a track. Both are shares of its width. */
export function track(start, width) {
  const bar = html("span", {});
  bar.style.marginLeft = `min(${100 * start}%, 100% - 3px)`;
  bar.style.width = `${100 * width}%`;
  return html("div", { class: "track" }, bar);
}

const short = new Intl.NumberFormat("en", { maximumSignificantDigits: 3 });
const compact = new Intl.NumberFormat("en", { maximumSignificantDigits: 3, notation: "compact" });
const known = (format) => (value) => (Number.isFinite(value) ? format(value) : "–");

export const count = known((value) => compact.format(value));
export const percent = known((share) => `${Math.round(1000 * share) / 10}%`);
export const seconds = known((time) => (time < 1 ? `${short.format(1000 * time)} ms` : `${short.format(time)} s`));
export const bytes = known((size) => {
  const power = size < 1 ? 0 : Math.min(Math.floor(Math.log10(size) / 3), 4);
  return `${short.format(size / 1000 ** power)} ${["B", "kB", "MB", "GB", "TB"][power]}`;
});
