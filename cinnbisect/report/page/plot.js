// Error against topological position, on a log scale, with a band each for zero, for infinity, and for
// the groups that have no counterpart in the base run.

const SERIES_COLOURS = ["#1657b8", "#0b8a7a", "#8a4fc2", "#b86e00", "#4d5866", "#c23f87"];
const SERIES_SIGNS = ["●", "■", "▲", "◆", "▼", "○"];
const MARGIN = { left: 46, right: 14, top: 22, bottom: 38 };
const BAND = 16;
const JOINED_POINTS = 400; // beyond this, lines and signs would only smear
const MAX_KEYS = 8;
const LABELLED_FINDINGS = 12;

class Plot {
  constructor(data, go) {
    this.data = data;
    this.canvas = $("#plot");
    const series = new Map();
    for (const group of data.groups) {
      for (const [step, rank, status, error] of group.checks) {
        const key = `${step} ${rank}`;
        if (!series.has(key)) series.set(key, { step, rank, points: [] });
        const { points } = series.get(key);
        const last = points.at(-1);
        if (last?.id !== group.id) points.push({ id: group.id, error, status });
        else if (status === "wrong" || (last.status !== "wrong" && (error ?? -1) > (last.error ?? -1))) {
          Object.assign(last, { error, status });
        }
      }
    }
    this.series = [...series.values()].sort((a, b) => a.step - b.step || a.rank - b.rank);
    $("#errors").hidden = !series.size || data.groups.length < 2;
    this.unmeasured = this.series.some((series) => series.points.some((point) => point.error === null));
    [this.ranks, this.steps] = [this.addFilter("rank"), this.addFilter("step")];
    this.canvas.onclick = (event) => this.nearest(event, (point, { step, rank }) => go(address(point.id, [step, rank])));
    this.canvas.onmousemove = (event) =>
      this.nearest(event, (point, series) => {
        this.canvas.title = `group ${point.id}, ${this.name(series)}: ${errorText(point.error) || "not measured"}, ${point.status}`;
      });
    new ResizeObserver(() => this.draw()).observe(this.canvas);
  }

  addFilter(field) {
    const values = ascending(this.series.map((series) => series[field]));
    const select = $(`#plot-${field}`);
    replace(select, ["all", ...values].map((value) => element("option", {}, value)));
    select.parentElement.hidden = values.length < 2;
    select.onchange = () => this.draw();
    return values;
  }

  // A series keeps its colour and sign whatever the menus leave out.
  look(series) {
    const [step, rank] = [this.steps.indexOf(series.step), this.ranks.indexOf(series.rank)];
    const colour = this.steps.length > 1 ? step : rank;
    const sign = this.ranks.length > 1 ? rank : step;
    return [SERIES_COLOURS[colour % SERIES_COLOURS.length], SERIES_SIGNS[sign % SERIES_SIGNS.length]];
  }

  name(series) {
    return `step ${series.step}` + (this.ranks.length > 1 ? `, rank ${series.rank}` : "");
  }

  shown() {
    const passes = (series, field) => ["all", String(series[field])].includes($(`#plot-${field}`).value);
    return this.series.filter((series) => passes(series, "step") && passes(series, "rank"));
  }

  nearest(event, use) {
    let best = null;
    for (const series of this.shown()) {
      for (const point of series.points) {
        const distance = (this.x(point.id) - event.offsetX) ** 2 + (this.y(point.error) - event.offsetY) ** 2;
        if (!best || distance < best.distance) best = { distance, point, series };
      }
    }
    if (best) use(best.point, best.series);
  }

  select(id) {
    this.selected = id;
    if (this.x) $("#plot-cursor").style.left = `${this.x(id)}px`;
  }

  scale(width, height) {
    let [low, high] = [-8, 0];
    const widen = (error) => {
      if (error > 0 && error < Infinity) {
        low = Math.min(low, Math.floor(Math.log10(error)));
        high = Math.max(high, Math.ceil(Math.log10(error)));
      }
    };
    for (const series of this.series) for (const point of series.points) widen(point.error);
    widen(this.data.rtol?.[1]);
    [this.low, this.high] = [Math.max(low, -18), Math.min(high, 12)];
    const [top, bottom] = [MARGIN.top + BAND, height - MARGIN.bottom - BAND * (this.unmeasured ? 2 : 1)];
    this.x = (id) => MARGIN.left + ((id + 0.5) / this.data.groups.length) * (width - MARGIN.left - MARGIN.right);
    this.y = (error) => {
      if (error === null) return bottom + 2 * BAND;
      if (error === 0) return bottom + BAND;
      if (error === Infinity) return top - BAND;
      const share = (Math.log10(error) - this.low) / (this.high - this.low);
      return bottom - Math.min(Math.max(share, 0), 1) * (bottom - top);
    };
  }

  draw() {
    const { clientWidth: width, clientHeight: height } = this.canvas;
    if (!width) return;
    [this.canvas.width, this.canvas.height] = [width * devicePixelRatio, height * devicePixelRatio];
    this.pen = this.canvas.getContext("2d");
    this.pen.scale(devicePixelRatio, devicePixelRatio);
    this.pen.font = "11px system-ui, sans-serif";
    this.pen.textBaseline = "middle";
    this.scale(width, height);
    this.select(this.selected);
    this.drawAxes(width, height);
    const shown = this.shown();
    for (const series of [...shown].reverse()) this.drawSeries(series, ...this.look(series));
    for (const series of shown) series.points.filter((point) => point.status === "wrong").forEach(this.ring, this);
    this.drawMarks(width);
    const keys = shown.map((series) =>
      element("span", { style: `color: ${this.look(series)[0]}` }, `${this.look(series)[1]} ${this.name(series)}`),
    );
    const alike = new Set(shown.map((series) => this.look(series).join())).size < shown.length;
    const crowded = `${shown.length} series: choose a step or a rank to tell them apart`;
    replace($("#plot-key"), alike || keys.length > MAX_KEYS ? [crowded] : keys);
  }

  line(points, colour, dashes = [], width = 1) {
    Object.assign(this.pen, { strokeStyle: colour, lineWidth: width });
    this.pen.setLineDash(dashes);
    this.pen.beginPath();
    for (const [x, y] of points) this.pen.lineTo(x, y);
    this.pen.stroke();
  }

  text(text, x, y, textAlign, fillStyle = "#5b6572") {
    Object.assign(this.pen, { textAlign, fillStyle });
    this.pen.fillText(text, x, y);
  }

  drawAxes(width, height) {
    const levels = [[0, "0"], [Infinity, "∞"], ...(this.unmeasured ? [[null, "n/a"]] : [])];
    const stride = Math.ceil((this.high - this.low) / 5);
    for (let power = Math.ceil(this.low / stride) * stride; power <= this.high; power += stride) {
      levels.push([10 ** power, power ? `1e${power}` : "1"]);
    }
    for (const [error, label] of levels) {
      this.line([[MARGIN.left, this.y(error)], [width - MARGIN.right, this.y(error)]], "#e6e9ee");
      this.text(label, MARGIN.left - 6, this.y(error), "right");
    }
    const total = this.data.groups.length;
    const decade = 10 ** Math.max(Math.floor(Math.log10(total / 8)), 0);
    const tick = [1, 2, 5, 10].map((factor) => factor * decade).find((size) => total / size <= width / 55) ?? total;
    for (let id = 0; id < total; id += tick) this.text(id, this.x(id), height - MARGIN.bottom + 14, "center");
    this.text("group, in topological order", (width + MARGIN.left) / 2, height - 8, "center");
  }

  drawMarks(width) {
    const upright = (id) => [[this.x(id), this.y(Infinity) - 4], [this.x(id), this.y(0)]];
    for (const id of this.data.findings.slice(0, LABELLED_FINDINGS).flat()) this.line(upright(id), "#b3261e", [2, 3]);
    for (const ids of this.data.findings.slice(0, 1)) {
      const names = ids.length > 4 ? `${ids.length} groups` : ids.join(", ");
      const x = Math.min(Math.max(this.x(this.data.first), 100), width - 100);
      this.text(`first wrong: ${ids.length > 1 ? "one of " : ""}${names}`, x, 8, "center", "#b3261e");
    }
    const [dtype, rtol] = this.data.rtol ?? [];
    if (this.data.rtol) this.line([[MARGIN.left, this.y(rtol)], [width - MARGIN.right, this.y(rtol)]], "#5b6572", [6, 4]);
    replace($("#plot-levels"), [
      this.data.rtol ? `The dashed line is rtol ${errorText(rtol)}${dtype && `, for ${dtype}`}. ` : "",
      this.unmeasured ? "At n/a nothing was compared." : "",
    ]);
  }

  drawSeries(series, colour, sign) {
    const points = series.points.map((point) => [this.x(point.id), this.y(point.error)]);
    this.pen.fillStyle = colour;
    if (points.length > JOINED_POINTS) {
      for (const [x, y] of points) this.pen.fillRect(x - 1, y - 1, 2, 2);
      return;
    }
    const measured = points.filter((_, place) => series.points[place].error !== null);
    this.line(measured, colour + (points.length > 60 ? "30" : "90"));
    this.pen.save();
    this.pen.font = `${points.length > 60 ? 6 : 10}px system-ui, sans-serif`;
    for (const [x, y] of points) this.text(sign, x, y, "center", colour);
    this.pen.restore();
  }

  ring(point) {
    Object.assign(this.pen, { strokeStyle: "#b3261e", lineWidth: 2 });
    this.pen.setLineDash([]);
    this.pen.beginPath();
    this.pen.arc(this.x(point.id), this.y(point.error), 6, 0, 2 * Math.PI);
    this.pen.stroke();
  }
}
