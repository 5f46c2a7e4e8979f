// The groups around the selected one, in layers from top to bottom.

const BOX = { width: 160, height: 36, across: 22, down: 24, lane: 12 };
const SIGNS = { agrees: "✓", wrong: "✕", inherits: "↓", unchecked: "?", absent: "–" };
const REACH = 3; // edges followed in each direction
const PER_SIDE = 5; // groups shown in each direction; both double where there is only one direction
const ABREAST = 3; // of the direct neighbours on one side; more would not fit
const MIN_ZOOM = 0.72; // below this the frame scrolls, so that the text stays legible

// Within one distance, the wrong come first, then the nearest in execution order.
function neighbourhood(groups, centre) {
  const found = new Set([centre]);
  const remoteness = (id) => (groups[id].status === "wrong" ? 0 : Math.abs(id - centre));
  const share = groups[centre].parents.length && groups[centre].children.length ? 1 : 2;
  for (const side of ["parents", "children"]) {
    let [front, room] = [[centre], PER_SIDE * share];
    for (let distance = 0; distance < REACH * share; distance++) {
      let next = ascending(front.flatMap((id) => groups[id][side])).filter((id) => !found.has(id));
      if (distance) next = next.filter((id) => groups[id].phase === groups[centre].phase);
      front = next.sort((a, b) => remoteness(a) - remoteness(b)).slice(0, Math.min(room, distance ? 2 : ABREAST));
      front.forEach((id) => found.add(id));
      room -= front.length;
    }
  }
  return ascending(found);
}

// Ids are in topological order. A group goes below its parents, and then as near to its children as it can.
function depthsOf(groups, ids) {
  const depths = new Map();
  const known = (others) => others.filter((id) => depths.has(id)).map((id) => depths.get(id));
  for (const id of ids) depths.set(id, Math.max(-1, ...known(groups[id].parents)) + 1);
  for (const id of [...ids].reverse()) {
    const below = known(groups[id].children.filter((child) => child > id));
    if (below.length) depths.set(id, Math.min(...below) - 1);
  }
  return depths;
}

// An edge that spans layers gets a narrow slot in each, so that it passes beside the boxes.
function layOut(groups, ids) {
  const depths = depthsOf(groups, ids);
  const layers = [];
  const slot = (depth, width) => {
    const made = { width, y: 8 + depth * (BOX.height + BOX.down), above: [] };
    (layers[depth] ??= []).push(made);
    return made;
  };
  const boxes = new Map(ids.map((id) => [id, slot(depths.get(id), BOX.width + BOX.across)]));
  const edges = [];
  for (const id of ids) {
    for (const parent of groups[id].parents.filter((other) => depths.get(other) < depths.get(id))) {
      const path = [boxes.get(parent)];
      for (let depth = depths.get(parent) + 1; depth < depths.get(id); depth++) path.push(slot(depth, BOX.lane));
      path.push(boxes.get(id));
      path.slice(1).forEach((stop, place) => stop.above.push(path[place]));
      edges.push({ ends: [parent, id], path });
    }
  }
  layers.forEach(place);
  const slots = layers.flat();
  const left = Math.min(...slots.map((stop) => stop.x - stop.width / 2));
  slots.forEach((stop) => (stop.x -= left));
  const width = Math.max(...slots.map((stop) => stop.x + stop.width / 2)) + 12;
  return { boxes, edges, width, height: layers.length * (BOX.height + BOX.down) - BOX.down + 16 };
}

// Put each slot under those that it reads, push the overlaps apart, and centre the boxes.
function place(layer) {
  const mean = (numbers) => numbers.reduce((sum, number) => sum + number, 0) / (numbers.length || 1);
  for (const stop of layer) stop.wantedX = mean(stop.above.map((other) => other.x));
  let edge = -Infinity;
  for (const stop of layer.sort((a, b) => a.wantedX - b.wantedX)) {
    stop.x = Math.max(stop.wantedX, edge + stop.width / 2);
    edge = stop.x + stop.width / 2;
  }
  const middle = mean(layer.filter((stop) => stop.width > BOX.lane).map((stop) => stop.x));
  for (const stop of layer) stop.x -= middle;
}

function edgeShape({ ends, path }, centre) {
  let [x, y] = [path[0].x, path[0].y + BOX.height];
  let outline = `M${x},${y}`;
  for (const stop of path.slice(1)) {
    const last = stop === path.at(-1);
    const to = last ? stop.x + Math.max(-50, Math.min(50, (x - stop.x) / 2)) : stop.x;
    outline += ` C${x},${y + 10} ${to},${stop.y - 18} ${to},${stop.y - 8}`;
    [x, y] = [to, stop.y + BOX.height];
    outline += last ? " v6 m-3,-5 l3,5 l3,-5" : ` V${y}`;
  }
  return shape("path", { d: outline, class: ends.includes(centre) ? "edge near" : "edge" });
}

function boxShape(group, at, { x, y }, selected, hidden) {
  const status = statusAt(group, at);
  const frame = (margin) => ({
    x: x - BOX.width / 2 - margin,
    y: y - margin,
    width: BOX.width + 2 * margin,
    height: BOX.height + 2 * margin,
    rx: 4 + margin,
  });
  const several = group.kernels.length > 1;
  const kernel = several ? `(${group.kernels.length} kernels)` : (group.kernels[0] ?? "").replace(/^\w+\./, "");
  const ops = group.ops.map(shortName).join("→");
  const fused = several || ops !== kernel ? ops || group.role : "";
  const about = [`${group.id}: ${status}, ${group.phase}`, group.kernels.join(", "), computes(group), group.place];
  if (hidden) about.push(`${hidden} more neighbours are not drawn`);
  return shape("a", { href: `#${address(group.id, status === "absent" ? [] : at)}`, class: status, "data-group": group.id }, [
    shape("title", {}, about.filter(Boolean).join("\n")),
    selected ? shape("rect", { ...frame(4), class: "ring" }) : "",
    shape("rect", frame(0)),
    shape("text", { x, y: y + 15, class: "title" }, `${SIGNS[status]} ${group.id}  ${kernel}`),
    shape("text", { x, y: y + 29 }, fused || group.place),
    hidden ? shape("text", { x: x + BOX.width / 2 + (selected ? 6 : 3), y: y + 22, class: "beyond" }, `+${hidden}`) : "",
  ]);
}

function shorten(label) {
  let letters = [...label.textContent].slice(0, 60);
  while (label.getComputedTextLength() > BOX.width - 10) {
    letters = letters.slice(0, -1);
    label.textContent = letters.join("") + "…";
  }
}

function drawGraph(data, centre, at) {
  const { groups } = data;
  const { boxes, edges, width, height } = layOut(groups, neighbourhood(groups, centre));
  const [svg, frame] = [$("#graph"), $("#graph-frame")];
  replace($("#graph-call"), at.length ? [`at ${momentName(data, at)}`] : []);
  const zoom = Math.min(Math.max(frame.clientWidth / width, MIN_ZOOM), 1.1);
  filled(svg, { viewBox: `0 0 ${width} ${height}`, width: Math.floor(width * zoom), height: height * zoom }, []);
  const hidden = (group) => [...group.parents, ...group.children].filter((id) => !boxes.has(id)).length;
  replace(svg, [
    edges.map((edge) => edgeShape(edge, centre)),
    [...boxes].map(([id, box]) => boxShape(groups[id], at, box, id === centre, hidden(groups[id]))),
  ]);
  $("#absent-key").hidden = !svg.querySelector(".absent");
  svg.querySelectorAll("text").forEach(shorten);
  const { x, y } = boxes.get(centre);
  frame.scrollTo(x * zoom - frame.clientWidth / 2, y * zoom - frame.clientHeight / 2);
}
