// All groups. Rows are made as they scroll into view, so the size of the model does not matter.

const BATCH = 100;
const SEARCHED = ["function", "members", "layer", "program", "reason", "passes"]; // of a group's facts
const COLUMNS = [
  { name: "group", numeric: true, key: (group) => group.id, cell: (group) => link(group.id, address(group.id)) },
  { name: "status", numeric: true, key: (group) => STATUSES.indexOf(group.status), cell: (group) => badge(group.status) },
  { name: "step", numeric: true, key: (group) => group.at[0] ?? "" },
  { name: "rank", numeric: true, key: (group) => group.at[1] ?? "" },
  { name: "error", numeric: true, key: (group) => group.error ?? -1, cell: (group) => errorText(group.error), first: -1 },
  { name: "phase", key: (group) => group.phase },
  { name: "kernel", key: (group) => group.kernels.join(", ") },
  { name: "ops", key: computes, cell: (group) => element("span", { class: group.ops.length ? "" : "dim" }, computes(group)) },
  { name: "source", key: (group) => group.place },
];

// The graph writes a chain of ops as "a→b", the table as "a → b", and a keyboard as "a->b".
const comparable = (text) => text.toLowerCase().replace(/\s*(→|->)\s*/g, "→");

// A filter is a value of the status menu.
function passes(group, filter) {
  if (filter === "indirect" || filter === "unjudged") return group[filter];
  if (filter.startsWith("from-")) return group.status === "inherits" && `from-${group.cause}` === filter;
  return !filter || group.status === filter;
}

class Table {
  constructor(data, go) {
    Object.assign(this, { data, go, column: COLUMNS[0], direction: 1, frame: $("#table-frame") });
    this.columns = COLUMNS.filter((column) => column.name !== "rank" || data.ranked);
    const headers = this.columns.map((column) => {
      const button = element("button", {}, column.name);
      button.onclick = () => this.sort(column);
      return element("th", {}, button);
    });
    replace($("#table thead"), [element("tr", {}, headers)]);
    $("#search").oninput = $("#status").onchange = () => this.refresh();
    this.frame.onscroll = () => {
      if (this.frame.scrollTop + 2 * this.frame.clientHeight > this.frame.scrollHeight) this.extend();
    };
    this.refresh();
  }

  sort(column) {
    this.direction = column === this.column ? -this.direction : (column.first ?? 1);
    this.column = column;
    this.refresh();
  }

  searchable(group) {
    const lines = group.sources.map(([file, line]) => this.data.files[file][2][line]);
    const facts = group.facts.filter(([label]) => SEARCHED.includes(label)).map(([, text]) => text);
    const tensors = group.calls[0].tensors.map(([, value]) => value);
    return comparable([group.status, group.phase, group.kernels, group.ops, computes(group), group.place, lines, facts, tensors].join(" "));
  }

  // "model.py:18" is that line alone: not line 182, nor a program that is named after its first line.
  has(group, term) {
    const [, name, line] = term.match(/^(.*\.py):(\d+)$/) ?? [];
    const isFile = (file) => `/${this.data.files[file][1]}`.toLowerCase().endsWith(`/${name}`);
    if (name) return group.sources.some(([file, own]) => own === Number(line) && isFile(file));
    return term === String(group.id) || (group.text ??= this.searchable(group)).includes(term);
  }

  search() {
    const terms = comparable($("#search").value).split(/\s+/).filter(Boolean);
    const groups = this.data.groups.filter((group) => passes(group, $("#status").value));
    const whole = groups.filter((group) => terms.every((term) => this.has(group, term)));
    const holdsPart = (group, term) => term.includes("→") && term.split("→").some((op) => group.ops.map(shortName).includes(op));
    const partly = whole.length ? [] : groups.filter((group) => terms.every((term) => holdsPart(group, term) || this.has(group, term)));
    $("#search-note").hidden = !partly.length;
    return whole.length ? whole : partly;
  }

  showOnly(filter) {
    [$("#status").value, $("#search").value] = [filter, ""];
    this.refresh();
    $("#all-groups").scrollIntoView();
    $("#status").focus({ preventScroll: true });
  }

  refresh() {
    const found = this.search();
    const order = this.column.numeric ? (a, b) => (a > b) - (a < b) : new Intl.Collator("en", { numeric: true }).compare;
    const keyed = found.map((group) => [this.column.key(group), group]);
    this.found = keyed.sort(([a], [b]) => this.direction * order(a, b)).map(([, group]) => group);
    document.querySelectorAll("#table th").forEach((header, place) => {
      const sorted = this.direction > 0 ? "ascending" : "descending";
      header.setAttribute("aria-sort", this.columns[place] === this.column ? sorted : "none");
    });
    replace($("#count"), [`${count(found.length)} of ${count(this.data.groups.length)}`]);
    replace($("#table tbody"), []);
    this.frame.scrollTop = 0;
    this.extend();
  }

  extend() {
    const body = $("#table tbody");
    for (const group of this.found.slice(body.rows.length, body.rows.length + BATCH)) {
      const made = row("td", this.columns.map((column) => (column.cell ?? column.key)(group)));
      made.dataset.group = group.id;
      made.addEventListener("click", (event) => {
        // The row's link acts by itself, and a drag that selects the row's text is not meant as a click.
        const selecting = !getSelection().isCollapsed && getSelection().containsNode(made, true);
        if (!event.target.closest("a") && !selecting) this.go(address(group.id));
      });
      body.append(made);
    }
    this.select(this.selected);
  }

  select(id) {
    this.selected = id;
    $("#table tr.selected")?.classList.remove("selected");
    $(`#table tr[data-group="${id}"]`)?.classList.add("selected");
  }
}
