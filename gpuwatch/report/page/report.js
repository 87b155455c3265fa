// Draws the map a page of rows at a time, so that thousands of GPUs open at once.
const PAGE = 64;
const { start, width, states, rows } = JSON.parse(document.getElementById("map-data").textContent);
const [list, search, order, more] = ["rows", "search", "order", "more"].map((id) => document.getElementById(id));

const element = (tag, properties) => Object.assign(document.createElement(tag), properties);
const moment = (bucket) => new Date(start + bucket * width).toISOString().slice(0, 16).replace("T", " ");

function drawRow({ name, lost, runs }) {
  const strip = element("div", { className: "strip" });
  for (let at = 0, bucket = 0; at < runs.length; at += 3) {
    const [length, code, quarters] = runs.slice(at, at + 3);
    const cell = strip.appendChild(element("div", { style: `flex:${length}` }));
    if (code >= 0) {
      const state = states[code];
      cell.className = "productive";
      cell.title = `${name}: ${quarters < 4 ? "partly " : ""}${state}, ${moment(bucket)} to ${moment(bucket + length)}`;
      cell.append(element("i", { className: state, style: `height:${quarters * 25}%` }));
    }
    bucket += length;
  }
  const row = element("div", { className: "row" });
  const share = lost >= 0.005 ? `${Math.round(lost * 100)}%` : "";
  const label = element("span", { title: name });
  label.append(element("bdi", { textContent: name }));
  row.append(label, strip, element("span", { textContent: share }));
  return row;
}

function draw(shown) {
  const wanted = search?.value.toLowerCase() ?? "";
  const found = rows.filter((row) => row.name.toLowerCase().includes(wanted));
  if (order?.value === "lost") found.sort((a, b) => b.lost - a.lost);
  list.replaceChildren(...found.slice(0, shown).map(drawRow));
  if (!found.length) list.append(element("p", { textContent: "No GPU matches." }));
  more.hidden = found.length <= shown;
  more.textContent = `Show more (${shown} of ${found.length} shown)`;
  more.onclick = () => draw(shown * 2);
}

for (const control of [search, order]) control?.addEventListener("input", () => draw(PAGE));
draw(PAGE);
