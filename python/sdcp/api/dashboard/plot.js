// A line over the last minute.

export const WINDOW_S = 60;
const MARGIN = { left: 38, right: 6, top: 8, bottom: 18 };

function shape(tag, attributes, text = "") {
  const made = document.createElementNS("http://www.w3.org/2000/svg", tag);
  for (const [name, value] of Object.entries(attributes)) made.setAttribute(name, value);
  made.textContent = text;
  return made;
}

/** The least round number that is not under `value`. */
export function roundUp(value) {
  const power = 10 ** Math.floor(Math.log10(value));
  return power * [1, 2, 4, 6, 8, 10].find((step) => step * power >= value);
}

/** `points` are [age in seconds, value], oldest first; NaN leaves a gap. `marks` are ages. */
export function draw(svg, points, top, label, marks) {
  const { width, height } = svg.getBoundingClientRect();
  const [left, right, floor] = [MARGIN.left, width - MARGIN.right, height - MARGIN.bottom];
  const x = (age) => right - ((right - left) * age) / WINDOW_S;
  const y = (value) => floor - ((floor - MARGIN.top) * value) / top;
  const shapes = [];
  for (const value of [0, top / 2, top]) {
    shapes.push(
      shape("line", { class: "grid", x1: left, x2: right, y1: y(value), y2: y(value) }),
      shape("text", { x: left - 6, y: y(value) + 4, "text-anchor": "end" }, label(value)),
    );
  }
  shapes.push(
    shape("text", { x: left, y: height - 2 }, `${WINDOW_S} s ago`),
    shape("text", { x: right, y: height - 2, "text-anchor": "end" }, "now"),
  );
  for (const age of marks.filter((age) => age <= WINDOW_S)) {
    shapes.push(shape("line", { class: "mark", x1: x(age), x2: x(age), y1: y(top), y2: floor }));
  }
  const runs = [[]];
  for (const [age, value] of points.filter(([age]) => age <= WINDOW_S)) {
    if (Number.isFinite(value)) runs.at(-1).push([x(age), y(value)]);
    else runs.push([]);
  }
  for (const run of runs.filter((run) => run.length)) {
    const line = `M${run[0]}L${run.join("L")}`;
    shapes.push(
      shape("path", { class: "area", d: `${line}V${floor}H${run[0][0]}Z` }),
      shape("path", { class: "line", d: line }),
    );
  }
  svg.replaceChildren(...shapes);
}
