// The selection lives in the address, so it can be linked to and the back button works:
// #group-17, #group-17-step-2-rank-0, or #list-wrong for a filter of the table.

async function unpack() {
  const text = atob($("#data").textContent);
  const bytes = new Uint8Array(text.length);
  for (let place = 0; place < text.length; place++) bytes[place] = text.charCodeAt(place);
  const data = await new Response(new Blob([bytes]).stream().pipeThrough(new DecompressionStream("deflate"))).json();
  data.groups.sort((a, b) => a.id - b.id);
  for (const group of data.groups) {
    for (const check of group.checks.filter((check) => check[3] !== null)) check[3] = Number(check[3]);
    const { at } = group.calls[0];
    Object.assign(group, { parents: [], children: [], at, error: errorAt(group, at) });
  }
  data.ranked = data.groups.some((group) => group.checks.some(([, rank]) => rank));
  for (const [parent, child] of data.edges) {
    data.groups[parent]?.children.push(child);
    if (data.groups[parent]) data.groups[child].parents.push(parent);
  }
  return data;
}

// Scroll to the selected group, unless it already begins in the upper half of the window.
function reveal(always = false) {
  const target = $("#no-such-group").hidden ? $("#group") : $("#no-such-group");
  const { top } = target.getBoundingClientRect();
  if (always || top < 0 || top > innerHeight / 2) target.scrollIntoView();
}

// Drawing a group replaces the link that was followed to it. The keyboard goes on from the same part.
function restoreFocus(before, id) {
  const replacement = before.dataset.group ? $(`#graph [data-group="${id}"]`) : $("#group-title");
  (before.isConnected && !before.disabled ? before : replacement).focus({ preventScroll: true });
}

function start(data) {
  const largest = data.groups.reduce((best, group) => (group.error > best.error ? group : best));
  let [group, focused] = [data.groups[data.first] ?? largest, null];
  const usual = group;
  const go = (target) => {
    focused = document.activeElement;
    if (location.hash === `#${target}`) follow(false);
    else location.hash = target;
  };
  [$("#loading").hidden, $("#groups").hidden] = [true, false];
  const [plot, table] = [new Plot(data, go), new Table(data, go)];
  const follow = (opening) => {
    const [, asked, ...moment] = location.hash.match(/^#group-(.*?)(?:-step-(\d+)-rank-(\d+))?$/) ?? [];
    const [, filter] = location.hash.match(/^#list-(.+)$/) ?? [];
    const addressed = /^\d+$/.test(asked) ? data.groups[Number(asked)] : undefined;
    group = addressed ?? (filter ? group : usual);
    const at = checksAt(group, moment.map(Number)).length ? moment.map(Number) : group.at;
    showGroup(data, group, at);
    if (group === largest && group.error && at === group.at && !data.findings.length) {
      $("#group-title").append(element("span", { class: "dim" }, " · the furthest from the base run"));
    }
    drawGraph(data, group.id, at);
    plot.select(group.id);
    table.select(group.id);
    $("#no-such-group").hidden = asked === undefined || Boolean(addressed);
    const known = `The groups are 0 to ${data.groups.length - 1}, and this is group ${group.id}.`;
    replace($("#no-such-group"), [`There is no group ${asked}. ${known}`]);
    if (focused) restoreFocus(focused, group.id);
    focused = null;
    if (filter) table.showOnly(filter);
    else if (asked !== undefined) reveal(opening);
  };
  $("#previous").addEventListener("click", () => go(address(group.id - 1)));
  $("#next").addEventListener("click", () => go(address(group.id + 1)));
  addEventListener("click", (event) => {
    const followed = event.target.closest("a");
    if (!followed || event.ctrlKey || event.metaKey || event.shiftKey) return;
    event.preventDefault();
    go(followed.getAttribute("href").slice(1));
  });
  addEventListener("hashchange", () => follow(false));
  follow(true);
}

start(await unpack());
