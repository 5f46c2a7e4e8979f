// The scripts are joined into one module. All text from a run enters the page through `element`, as text.

const $ = (selector) => document.querySelector(selector);
const CONTROL = /[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069]/g;
const STATUSES = ["wrong", "inherits", "unchecked", "agrees"];

function printable(text) {
  return String(text).replace(CONTROL, (c) => "\\u" + c.charCodeAt(0).toString(16).padStart(4, "0"));
}

function filled(node, attributes, children) {
  for (const [name, value] of Object.entries(attributes)) node.setAttribute(name, value);
  for (const child of children.flat()) node.append(child instanceof Node ? child : printable(child));
  return node;
}

const element = (tag, attributes, ...children) => filled(document.createElement(tag), attributes, children);
const shape = (tag, attributes, ...children) =>
  filled(document.createElementNS($("#graph").namespaceURI, tag), attributes, children);

function replace(parent, children) {
  parent.replaceChildren();
  filled(parent, {}, children);
}

const row = (tag, cells) => element("tr", {}, cells.map((cell) => element(tag, {}, cell)));
const badge = (status) => element("span", { class: `status ${status}` }, status);
const link = (id) => element("a", { href: `#group-${id}` }, id);
const shortName = (name) => name.replace(/^pd_op\./, "");
const chain = (ops) => ops.map(shortName).join(" → ");
const computes = (group) => chain(group.ops) || (group.role ?? "");
const count = (number) => number.toLocaleString("en");
const ascending = (numbers) => [...new Set(numbers)].sort((a, b) => a - b);

function errorText(error) {
  if (error === null) return "";
  if (error === Infinity) return "∞";
  return error === 0 || (error >= 0.001 && error < 1e4) ? String(error) : error.toExponential();
}
