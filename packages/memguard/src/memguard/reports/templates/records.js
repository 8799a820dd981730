"use strict";
// Cells are only ever set as text, so nothing from a record can become markup.
const PAGE = 50;
const byId = (id) => document.getElementById(id);
const { words, rows: packed } = JSON.parse(byId("record-data").textContent);
const rows = packed.map(([file, found, action, tags, line, group, ...numbers]) => ({
  file: words[file],
  line,
  cells: [`${words[file]} ${line}`, words[found], words[action], words[tags], group, ...numbers],
}));
const headers = [...byId("records").querySelectorAll("th")];
const compareText = new Intl.Collator(undefined, { numeric: true }).compare;
let shown = rows;
let page = 0;

function draw() {
  const first = page * PAGE;
  byId("records").tBodies[0].replaceChildren(...shown.slice(first, first + PAGE).map((row) => {
    const line = document.createElement("tr");
    row.cells.forEach((value, column) => {
      const cell = line.insertCell();
      cell.textContent = value ?? "n/a";
      cell.className = headers[column].className;
      cell.hidden = headers[column].hidden;
    });
    return line;
  }));
  const last = Math.min(first + PAGE, shown.length);
  const count = shown.length.toLocaleString("en");
  byId("count").textContent = shown.length ? `${first + 1} to ${last} of ${count}` : "No record matches";
  byId("previous").disabled = page === 0;
  byId("next").disabled = last === shown.length;
}

function filter() {
  const wanted = byId("search").value.trim().toLowerCase();
  const column = { found: 1, action: 2 }[byId("only").value];
  shown = rows.filter(({ cells }) =>
    (!column || (cells[column] && !cells[column].startsWith("skipped"))) &&
    cells.slice(0, 5).join("\n").toLowerCase().includes(wanted));
  page = 0;
  draw();
}

function comparison(column) {
  if (column === 0) return (a, b) => (a.file === b.file ? a.line - b.line : compareText(a.file, b.file));
  if (column > 4) return (a, b) => (a.cells[column] ?? -1) - (b.cells[column] ?? -1);
  return (a, b) => compareText(a.cells[column], b.cells[column]);
}

headers.forEach((header, column) => header.addEventListener("click", () => {
  const now = header.getAttribute("aria-sort");
  const rising = now ? now === "descending" : column === 0;
  headers.forEach((other) => other.removeAttribute("aria-sort"));
  header.setAttribute("aria-sort", rising ? "ascending" : "descending");
  const compare = comparison(column);
  rows.sort(rising ? compare : (a, b) => compare(b, a));
  filter();
}));
byId("search").addEventListener("input", filter);
byId("only").addEventListener("change", filter);
byId("previous").addEventListener("click", () => { page -= 1; draw(); });
byId("next").addEventListener("click", () => { page += 1; draw(); });
byId("browser").hidden = false;
draw();
