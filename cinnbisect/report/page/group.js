// The selected group in full.

const MAX_LINKS = 30;
const MAX_CALLS = 12;

function links(ids) {
  const shown = ids.slice(0, MAX_LINKS).flatMap((id, place) => (place ? [", ", link(id)] : [link(id)]));
  return ids.length > MAX_LINKS ? [...shown, ` and ${count(ids.length - MAX_LINKS)} more`] : shown;
}

function callsText(checks) {
  const ranked = checks.some(([, rank]) => rank !== checks[0][1]);
  const texts = checks.slice(0, MAX_CALLS).map(([step, rank, status, error]) => {
    const differently = checks.some((check) => check[2] !== status) ? ` (${status})` : "";
    return `step ${step}${ranked ? ` rank ${rank}` : ""}: ${errorText(error) || "not measured"}${differently}`;
  });
  return texts.join(" · ") + (checks.length > MAX_CALLS ? ` and ${count(checks.length - MAX_CALLS)} more` : "");
}

// Show the lines numbered `own` with those around them. `lineAt` gives undefined for a line that is unknown.
function excerpt(own, context, lineAt, wrong) {
  const offsets = Array.from({ length: 2 * context + 1 }, (_, place) => place - context);
  const near = ascending(own.flatMap((number) => offsets.map((offset) => number + offset)));
  const [known, ours] = [near.filter((number) => lineAt(number) !== undefined), new Set(own)];
  const look = (number) => (number === wrong ? "own wrong-line" : ours.has(number) ? "own" : "");
  return known.flatMap((number, place) => [
    ...(place && number !== known[place - 1] + 1 ? [element("div", {}, "…")] : []),
    element("div", { class: look(number), title: printable(lineAt(number)) }, lineAt(number)),
  ]);
}

function sourceLines(data, group) {
  return [...new Set(group.sources.map(([file]) => file))].flatMap((file) => {
    const [name, , lines] = data.files[file];
    const own = group.sources.filter(([other]) => other === file).map(([, line]) => line);
    const wrong = group.sources.length > 1 && group.wrongLine?.[0] === file ? group.wrongLine[1] : undefined;
    return excerpt(own, 1, (line) => (line in lines ? `${name}:${line}  ${lines[line]}` : undefined), wrong);
  });
}

function fillPart(selector, inner, children) {
  $(selector).hidden = !children.length;
  replace($(`${selector} ${inner}`), children);
}

function factsOf(data, group) {
  const remark = (text) => element("span", { class: "dim" }, `  (${text})`);
  const members = (group.members ?? []).map((name) => name.replace(/^(pd|cinn)_op\./, "")).join(" → ");
  const inherits = group.status === "inherits" && data.groups[group.cause]?.status === "wrong";
  return [
    ["why", group.why ?? ""],
    ["cause", inherits ? ["it inherits the error of group ", link(group.cause)] : ""],
    ["with", group.suspects ? [...links(group.suspects), ": the fault lies in one of them or here"] : ""],
    [group.kernels.length > 1 ? "kernels" : "kernel", group.kernels.join(", ")],
    ["role", group.role ?? ""],
    [group.ops.length > 1 ? "ops" : "op", group.ops.length ? [chain(group.ops), members && remark("as your program has them")] : ""],
    ["members", members && [members, remark("as the compiler lists them, after its rewrites")]],
    ...group.facts,
    ["reads", links(group.parents)],
    ["read by", links(group.children)],
    ["error", callsText(group.checks)],
  ].filter(([, value]) => value.length);
}

function showGroup(data, group) {
  replace($("#group-title"), [`Group ${group.id} `, badge(group.status), element("span", { class: "dim" }, ` ${group.phase}`)]);
  const facts = factsOf(data, group);
  replace($("#group-facts"), facts.map(([label, value]) => [element("dt", {}, label), element("dd", { class: label === "function" ? "long-name" : "" }, value)]));
  fillPart("#source", ".code", sourceLines(data, group));
  replace($("#source h3"), [group.role ? "Source of the ops that it serves" : "Source"]);
  $("#source h3").title = printable([...new Set(group.sources.map(([file]) => data.files[file][1]))].join("\n"));
  fillPart("#tensors", "tbody", group.tensors.map((cells) => row("td", cells)));
  if (group.at) replace($("#tensors h3"), [`Tensors at step ${group.at[0]} on rank ${group.at[1]}`]);
  replace($("#maps"), group.maps.map(mapView));
  for (const side of ["before", "after"]) {
    const [listing, own] = group[side] ?? [0, []];
    fillPart(`#${side}`, ".code", excerpt(own, data.context, (index) => data.listings[listing][index]));
  }
  fillPart("#generated", "pre", group.code ? [group.code] : []);
  $("#previous").disabled = group.id === 0;
  $("#next").disabled = group.id === data.groups.length - 1;
}
