// The selected group in full.

const MAX_CALLS = 24;

// Each step and rank at which a group ran, or the group that does its work on another rank, with its error.
function callLinks(data, group, at) {
  const twins = group.work ? data.groups.filter((other) => String(other.work) === String(group.work)) : [group];
  const calls = new Map(twins.flatMap((twin) => twin.checks.map((check) => [address(twin.id, check), [twin, check.slice(0, 2)]])));
  const sorted = [...calls].sort(([, [, a]], [, [, b]]) => a[0] - b[0] || a[1] - b[1]);
  const shown = sorted.slice(0, MAX_CALLS).map(([target, [twin, moment]]) => {
    const name = momentName(data, moment) + (twin === group ? "" : ` (group ${twin.id})`);
    const error = errorText(errorAt(twin, moment));
    const lead = target === address(group.id, at) ? element("b", {}, name) : link(name, target);
    return element("div", {}, lead, `: ${statusAt(twin, moment)}${error && `, error ${error}`}`);
  });
  return calls.size > MAX_CALLS ? [...shown, `and ${count(calls.size - MAX_CALLS)} more`] : shown;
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

function showGroup(data, group, at) {
  const when = element("span", { class: "dim" }, `${at.length ? ` at ${momentName(data, at)},` : ""} ${group.phase}`);
  replace($("#group-title"), [`Group ${group.id} `, badge(statusAt(group, at)), when]);
  const call = group.calls.find((call) => String(call.at) === String(at));
  const facts = [
    ...group.facts.map(([label, text]) => [label, pieces(text).map((piece) => (typeof piece === "string" ? piece : link(...piece)))]),
    ["calls", callLinks(data, group, at)],
    ["tensors", call ? [] : [`not on this page; give \`cinnbisect show\` ${group.id} --step ${at[0]} --rank ${at[1]}`]],
  ].filter(([, value]) => value.length);
  replace($("#group-facts"), facts.map(([label, value]) => [element("dt", {}, label), element("dd", { "data-label": label }, value)]));
  fillPart("#source", ".code", sourceLines(data, group));
  replace($("#source h3"), [group.role ? "Source of the ops that it serves" : "Source"]);
  $("#source h3").title = printable([...new Set(group.sources.map(([file]) => data.files[file][1]))].join("\n"));
  fillPart("#tensors", "tbody", (call?.tensors ?? []).map((cells) => row("td", cells)));
  replace($("#tensors h3"), [`Tensors at ${momentName(data, at)}`]);
  replace($("#maps"), (call?.maps ?? []).map(mapView));
  for (const side of ["before", "after"]) {
    const [listing, own] = group[side] ?? [0, []];
    fillPart(`#${side}`, ".code", excerpt(own, data.context, (index) => data.listings[listing][index]));
  }
  fillPart("#generated", "pre", group.code ? [group.code] : []);
  $("#previous").disabled = group.id === 0;
  $("#next").disabled = group.id === data.groups.length - 1;
}
