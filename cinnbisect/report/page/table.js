// All groups. Rows are made as they scroll into view, so the size of the model does not matter.

const BATCH = 100;
const COLUMNS = [
  { name: "group", key: (group) => group.id, cell: (group) => link(group.id) },
  { name: "status", key: (group) => STATUSES.indexOf(group.status), cell: (group) => badge(group.status) },
  { name: "error", key: (group) => group.error ?? -1, cell: (group) => errorText(group.error), first: -1 },
  { name: "phase", key: (group) => group.phase },
  { name: "kernel", key: (group) => group.kernels.join(", ") },
  { name: "ops", key: (group) => chain(group.ops) },
  { name: "source", key: (group) => group.place },
];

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
    const facts = group.facts.filter(([label]) => label !== "program").map(([, text]) => text);
    return [group.status, group.phase, group.kernels, group.ops, group.place, places, facts].join(" ").toLowerCase();
  }

  refresh() {
    const [terms, status] = [$("#search").value.toLowerCase().split(/\s+/).filter(Boolean), $("#status").value];
    const has = (group, term) => term === String(group.id) || (group.text ??= this.searchable(group)).includes(term);
    const found = this.data.groups.filter(
      (group) => (!status || group.status === status) && terms.every((term) => has(group, term)),
    );
    const order = this.column.cell ? (a, b) => (a > b) - (a < b) : new Intl.Collator("en", { numeric: true }).compare;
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
      made.onclick = () => getSelection().isCollapsed && this.choose(group.id);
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
