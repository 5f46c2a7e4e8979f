// The selection lives in the address, as #group-17, so it can be linked to and the back button works.

async function unpack() {
  const text = atob($("#data").textContent);
  const bytes = new Uint8Array(text.length);
  for (let place = 0; place < text.length; place++) bytes[place] = text.charCodeAt(place);
  const data = await new Response(new Blob([bytes]).stream().pipeThrough(new DecompressionStream("deflate"))).json();
  data.groups.sort((a, b) => a.id - b.id);
  for (const group of data.groups) {
    Object.assign(group, { parents: [], children: [], error: null });
    for (const check of group.checks.filter((check) => check[3] !== null)) {
      check[3] = Number(check[3]);
      group.error = Math.max(group.error ?? 0, check[3]);
    }
  }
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
  const usual = data.groups[data.first] ?? largest;
  const asked = () => location.hash.match(/^#group-(.*)$/)?.[1];
  const addressed = () => (/^\d+$/.test(asked()) ? data.groups[Number(asked())] : undefined);
  const current = () => addressed() ?? usual;
  let focused = null;
  const choose = (id) => {
    if (addressed()?.id === id) return reveal();
    focused = document.activeElement;
    location.hash = `group-${id}`;
  };
  [$("#loading").hidden, $("#groups").hidden] = [true, false];
  const [plot, table] = [new Plot(data, choose), new Table(data, choose)];
  const select = (opening) => {
    const group = current();
    showGroup(data, group);
    if (group === largest && group.error && !data.findings.length) {
      $("#group-title").append(element("span", { class: "dim" }, " · the furthest from the base run"));
    }
    drawGraph(data.groups, group.id);
    plot.select(group.id);
    table.select(group.id);
    $("#no-such-group").hidden = asked() === undefined || Boolean(addressed());
    const known = `The groups are 0 to ${data.groups.length - 1}, and this is group ${group.id}.`;
    replace($("#no-such-group"), [`There is no group ${asked()}. ${known}`]);
    if (focused) restoreFocus(focused, group.id);
    focused = null;
    if (asked() !== undefined) reveal(opening);
  };
  $("#previous").addEventListener("click", () => choose(current().id - 1));
  $("#next").addEventListener("click", () => choose(current().id + 1));
  addEventListener("click", (event) => {
    const followed = event.target.closest("a");
    if (!followed || event.ctrlKey || event.metaKey || event.shiftKey) return;
    event.preventDefault();
    if (followed.dataset.filter) return table.showOnly(followed.dataset.filter);
    choose(Number(followed.getAttribute("href").replace("#group-", "")));
  });
  addEventListener("hashchange", () => select(false));
  select(true);
}

start(await unpack());
