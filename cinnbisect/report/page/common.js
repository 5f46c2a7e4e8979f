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
// A moment is a step and a rank. Without one, a group opens where it is at its worst.
const address = (id, [step, rank] = []) => `group-${id}` + (step === undefined ? "" : `-step-${step}-rank-${rank}`);
const link = (text, target) => element("a", { href: `#${target}` }, text);
const pieces = (text) => (typeof text === "string" ? [text] : text);
const checksAt = (group, [step, rank]) => group.checks.filter((check) => check[0] === step && check[1] === rank);
const momentName = (data, [step, rank]) => (step === undefined ? "" : `step ${step}${data.ranked ? ` on rank ${rank}` : ""}`);
const shortName = (name) => name.replace(/^pd_op\./, "");
const chain = (ops) => ops.map(shortName).join(" → ");
const computes = (group) => chain(group.ops) || (group.role ?? "");
const count = (number) => number.toLocaleString("en");
const ascending = (numbers) => [...new Set(numbers)].sort((a, b) => a - b);

// A group before the fault agrees in the fault's step, though it may inherit the error in the next one.
function statusAt(group, at) {
  const seen = checksAt(group, at).map((check) => check[2]);
  return STATUSES.find((status) => seen.includes(status)) ?? (at.length ? "absent" : group.status);
}

function errorAt(group, at) {
  const errors = checksAt(group, at).map((check) => check[3]).filter((error) => error !== null);
  return errors.length ? Math.max(...errors) : null;
}

function errorText(error) {
  if (error === null) return "";
  if (error === Infinity) return "∞";
  return error === 0 || (error >= 0.001 && error < 1e4) ? String(error) : error.toExponential();
}
