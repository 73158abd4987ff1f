// The reports' interactive parts. File names reach the page through textContent only.

const ROWS_PER_PAGE = 50;

function setUpSlider(slider) {
  const input = slider.querySelector("input");
  input.addEventListener("input", () => slider.style.setProperty("--split", `${input.value}%`));
}

/** The slider compares the first thumbnail, the input, with the selected one. */
function setUpMethodSelector(container) {
  const [before, after] = container.querySelectorAll(".slider img");
  const buttons = [...container.querySelectorAll(".methods button")];

  function selectMethod(selected) {
    for (const button of buttons) button.setAttribute("aria-pressed", button === selected);
    const { src, alt } = selected.querySelector("img");
    Object.assign(after, { src, alt });
    container.querySelector(".slider span + span").textContent = alt;
  }

  before.src = buttons[0].querySelector("img").src;
  for (const button of buttons) button.addEventListener("click", () => selectMethod(button));
  selectMethod(container.querySelector("[aria-pressed=true]"));
}

/** Each row of the embedded JSON holds the table's cells, starting with the name and the status. */
function setUpFileTable(table) {
  const [search, status, count, showMore] = ["search", "status", "count", "show-more"].map((id) =>
    document.getElementById(id),
  );
  const rows = JSON.parse(document.getElementById("rows").content.textContent);
  const labels = [...table.tHead.rows[0].cells].map((cell) => cell.textContent);
  const foldText = (text) => text.normalize().toLowerCase();
  const body = table.tBodies[0];
  let matches;

  function appendPage() {
    for (const cells of matches.slice(body.rows.length, body.rows.length + ROWS_PER_PAGE)) {
      const row = body.insertRow();
      cells.forEach((text, index) => {
        const cell = row.insertCell();
        cell.textContent = text;
        cell.dataset.label = labels[index];
      });
    }
    count.textContent = `Showing ${body.rows.length.toLocaleString("en")} of ${matches.length.toLocaleString("en")}.`;
    showMore.hidden = body.rows.length === matches.length;
  }

  function applyFilters() {
    const [query, selectedStatus] = [foldText(search.value.trim()), status.value];
    matches = rows.filter(
      (row) => (!selectedStatus || row[1] === selectedStatus) && (!query || foldText(row[0]).includes(query)),
    );
    body.replaceChildren();
    appendPage();
  }

  for (const filter of [search, status]) filter.addEventListener("input", applyFilters);
  showMore.addEventListener("click", appendPage);
  applyFilters();
}

document.querySelectorAll(".slider").forEach(setUpSlider);
document.querySelectorAll(".case").forEach(setUpMethodSelector);
document.querySelectorAll("#files").forEach(setUpFileTable);
