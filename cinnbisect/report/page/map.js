// Where a tensor's wrong elements lie. A cell with even one of them is clearly darker than a clean one.

function heat(cells, describe) {
  const [rows, columns] = [cells.length, cells[0].length];
  const size = Math.floor(512 / Math.max(rows, columns));
  const canvas = element("canvas", { width: columns * size, height: rows * size, role: "img" });
  const pen = canvas.getContext("2d");
  const gap = size >= 16 ? 1 : 0;
  pen.fillStyle = "#d9dee5";
  pen.fillRect(0, 0, canvas.width, canvas.height);
  cells.forEach((shares, y) =>
    shares.forEach((share, x) => {
      pen.fillStyle = share ? `hsl(4 70% ${68 - share * 0.3}%)` : "#fff";
      pen.fillRect(x * size, y * size, size - gap, size - (rows > 1 ? gap : 0));
    }),
  );
  canvas.onmousemove = (event) => {
    const cell = (offset, length, total) => Math.min(Math.max(Math.floor((offset / length) * total), 0), total - 1);
    const [y, x] = [cell(event.offsetY, canvas.clientHeight, rows), cell(event.offsetX, canvas.clientWidth, columns)];
    canvas.title = `${describe(y, x)}: ${cells[y][x] === 1 ? "up to " : ""}${cells[y][x]}% off`;
  };
  return canvas;
}

function span(bin, bins, size) {
  const [first, last] = [Math.ceil((bin * size) / bins), Math.ceil(((bin + 1) * size) / bins) - 1];
  return first === last ? first : `${first}-${last}`;
}

function mapView(map) {
  const [rows, columns] = [map.cells.length, map.cells[0].length];
  const matrix = heat(map.cells, (y, x) => `row ${span(y, rows, map.rows)}, column ${span(x, columns, map.columns)}`);
  matrix.style.height = `${Math.min(Math.max(rows * 16, 24), 2 * 64 + 2)}px`;
  matrix.setAttribute("aria-label", printable(map.pattern.join("; ")));
  const axes = map.axes.map(([axis]) => axis);
  const outer = axes.slice(0, -1);
  const down = outer.length ? `Down: ${outer.length > 1 ? "axes" : "axis"} ${outer.join(", ")}. ` : "";
  const across = axes.length ? `Across: axis ${axes.at(-1)}. ` : "";
  const strips = map.axes.flatMap(([axis, shares]) => [
    element("span", {}, `axis ${axis} (${count(map.shape[axis])})`),
    heat([shares], (_, x) => `index ${span(x, shares.length, map.shape[axis])}`),
  ]);
  return element("div", {}, [
    element("h3", {}, `Where ${map.name} differs from the base run`),
    element("p", { class: "pattern" }, map.pattern.join("; ").replace(/^./, (letter) => letter.toUpperCase()) + "."),
    element("div", { class: "map" }, [
      element("figure", {}, [
        matrix,
        element("figcaption", { class: "dim small" }, `${down}${across}White agrees; darker, more is off.`),
        element("div", { class: "axes" }, outer.length ? strips : []),
      ]),
      element("table", {}, row("th", ["worst at", "base", "compiled", "ratio"]), map.worst.map((cells) => row("td", cells))),
    ]),
  ]);
}
