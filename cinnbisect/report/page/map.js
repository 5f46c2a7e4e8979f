// Where a tensor's wrong elements lie. A cell with even one of them is clearly darker than a clean one.

function heat(cells, height, describe) {
  const [rows, columns] = [cells.length, cells[0].length];
  const [across, down] = [Math.floor(768 / columns), Math.ceil((2 * height) / rows)];
  const canvas = element("canvas", { width: columns * across, height: rows * down, role: "img" });
  canvas.style.height = `${height + 2}px`;
  const pen = canvas.getContext("2d");
  const gap = (size, cells) => (size >= 12 && cells > 1 ? 2 : 0);
  pen.fillStyle = "#d9dee5";
  pen.fillRect(0, 0, canvas.width, canvas.height);
  cells.forEach((shares, y) =>
    shares.forEach((share, x) => {
      pen.fillStyle = share ? `hsl(4 70% ${68 - share * 0.3}%)` : "#fff";
      pen.fillRect(x * across, y * down, across - gap(across, columns), down - gap(down, rows));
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
  const cellName = (y, x) => `row ${span(y, rows, map.rows)}, column ${span(x, columns, map.columns)}`;
  const matrix = heat(map.cells, Math.min(Math.max(rows * 16, 24), 128), cellName);
  matrix.setAttribute("aria-label", printable(map.pattern.join("; ")));
  const axes = map.axes.map(([axis]) => axis);
  const outer = axes.slice(0, -1);
  const down = outer.length ? `Down: ${outer.length > 1 ? "axes" : "axis"} ${outer.join(", ")}. ` : "";
  const across = axes.length ? `Across: axis ${axes.at(-1)}. ` : "";
  const strips = map.axes.flatMap(([axis, shares]) => [
    element("span", {}, `axis ${axis} (${count(map.shape[axis])})`),
    heat([shares], 10, (_, x) => `index ${span(x, shares.length, map.shape[axis])}`),
  ]);
  return element("div", {}, [
    element("h3", {}, map.title),
    element("p", { class: "pattern" }, map.pattern.join("; ").replace(/^./, (letter) => letter.toUpperCase()) + "."),
    element("div", { class: "map" }, [
      element("figure", {}, [
        matrix,
        element("figcaption", { class: "dim small" }, `${down}${across}White agrees; darker, more is off.`),
        element("div", { class: "axes" }, outer.length ? strips : []),
      ]),
      element("table", {}, row("th", ["worst at", "base", "became", "ratio"]), map.worst.map((cells) => row("td", cells))),
    ]),
  ]);
}
