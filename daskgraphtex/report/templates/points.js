const form = document.forms[0];
const link = document.querySelector("a[download]");

function updateTable() {
  const figures = [...form.querySelectorAll("figure")];
  const lines = figures.map((figure) => figure.dataset.line + (figure.querySelector(":checked")?.value ?? ""));
  link.href = "data:text/csv;charset=utf-8," + encodeURIComponent([form.dataset.header, ...lines, ""].join("\n"));
  document.querySelector("output").value = form.querySelectorAll(":checked").length;
}

form.addEventListener("change", updateTable);
addEventListener("pageshow", updateTable);
