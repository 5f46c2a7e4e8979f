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

function start(data) {
  const largest = data.groups.reduce((best, group) => (group.error > best.error ? group : best));
  const usual = data.groups[data.findings[0]] ?? largest;
  const addressed = () => data.groups[location.hash.match(/^#group-(\d+)$/)?.[1]];
  const current = () => addressed() ?? usual;
  const reveal = () => {
    const { top } = $("#group").getBoundingClientRect();
    if (top < 0 || top > innerHeight - 200) $("#group").scrollIntoView();
  };
  const choose = (id) => (current().id === id ? reveal() : (location.hash = `group-${id}`));
  [$("#loading").hidden, $("#groups").hidden] = [true, false];
  const [plot, table] = [new Plot(data, choose), new Table(data, choose)];
  const select = () => {
    const group = current();
    showGroup(data, group);
    if (group === largest && group.error && !data.findings.length) {
      $("#group-title").append(element("span", { class: "dim" }, " · the largest error"));
    }
    drawGraph(data.groups, group.id);
    plot.select(group.id);
    table.select(group.id);
    if (addressed()) reveal();
  };
  $("#previous").onclick = () => choose(current().id - 1);
  $("#next").onclick = () => choose(current().id + 1);
  $("#answer").onclick = (event) => event.target.hash === location.hash && reveal();
  addEventListener("hashchange", select);
  select();
}

start(await unpack());
