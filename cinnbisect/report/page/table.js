// All groups. Rows are made as they scroll into view, so the size of the model does not matter.

const BATCH = 100;
const COLUMNS = [
  { name: "group", numeric: true, key: (group) => group.id, cell: (group) => link(group.id) },
  { name: "status", numeric: true, key: (group) => STATUSES.indexOf(group.status), cell: (group) => badge(group.status) },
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
  if (filter === "indirect") return group.indirect;
  if (filter === "unjudged") return group.status === "inherits" && group.facts.some(([label]) => label === "reason");
  if (filter.startsWith("from-")) return group.status === "inherits" && `from-${group.cause}` === filter;
  return !filter || group.status === filter;
}

class Table {
  constructor(data, choose) {
    Object.assign(this, { data, choose, column: COLUMNS[0], direction: 1, frame: $("#table-frame") });
    const headers = COLUMNS.map((column) => {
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
    const places = group.sources.map(([file, line]) => `${this.data.files[file][0]}:${line} ${this.data.files[file][2][line]}`);
    const names = [group.kernels, group.ops, computes(group), chain(group.members ?? [])];
    const [facts, tensors] = [group.facts.map(([, text]) => text), group.tensors.map(([, value]) => value)];
    return comparable([group.status, group.phase, names, group.place, places, facts, tensors].join(" "));
  }

  showOnly(filter) {
    [$("#status").value, $("#search").value] = [filter, ""];
    this.refresh();
    $("#all-groups").scrollIntoView();
    $("#status").focus({ preventScroll: true });
  }

  refresh() {
    const [terms, filter] = [comparable($("#search").value).split(/\s+/).filter(Boolean), $("#status").value];
    const has = (group, term) => term === String(group.id) || (group.text ??= this.searchable(group)).includes(term);
    const found = this.data.groups.filter((group) => passes(group, filter) && terms.every((term) => has(group, term)));
    const order = this.column.numeric ? (a, b) => (a > b) - (a < b) : new Intl.Collator("en", { numeric: true }).compare;
    const keyed = found.map((group) => [this.column.key(group), group]);
    this.found = keyed.sort(([a], [b]) => this.direction * order(a, b)).map(([, group]) => group);
    document.querySelectorAll("#table th").forEach((header, place) => {
      const sorted = this.direction > 0 ? "ascending" : "descending";
      header.setAttribute("aria-sort", COLUMNS[place] === this.column ? sorted : "none");
    });
    replace($("#count"), [`${count(found.length)} of ${count(this.data.groups.length)}`]);
    replace($("#table tbody"), []);
    this.frame.scrollTop = 0;
    this.extend();
  }

  extend() {
    const body = $("#table tbody");
    for (const group of this.found.slice(body.rows.length, body.rows.length + BATCH)) {
      const made = row("td", COLUMNS.map((column) => (column.cell ?? column.key)(group)));
      made.dataset.group = group.id;
      made.addEventListener("click", (event) => {
        // The row's link acts by itself, and a drag that selects the row's text is not meant as a click.
        const selecting = !getSelection().isCollapsed && getSelection().containsNode(made, true);
        if (!event.target.closest("a") && !selecting) this.choose(group.id);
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
