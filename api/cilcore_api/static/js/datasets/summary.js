// Summary and class table of a stored dataset or an upload preview.

import { h } from "../dom.js";
import { formatInteger } from "../format.js";
import { renderDescriptionList } from "../ui/controls.js";
import { renderInlineCode, renderNotice } from "../ui/states.js";
import { renderTable } from "../ui/table.js";

export const getClassNames = ({ class_names, labels }) => (class_names ?? labels).map(String);
export const formatTotal = (counts) => formatInteger(counts.reduce((sum, count) => sum + count, 0));
export const formatImageShape = ({ shape: [height, width, channels] }) =>
  `${width} × ${height}, ${channels > 1 ? "colour" : "grey"}`;

export const renderDatasetSummary = (dataset) => [
  renderDescriptionList([
    ["Classes", formatInteger(dataset.labels.length)],
    ["Training images", formatTotal(dataset.train_counts)],
    ["Test images", formatTotal(dataset.test_counts)],
    ["Stored as", `${formatImageShape(dataset)}${dataset.margin ? ", with the margins of each photo" : ""}`],
  ]),
  renderDescriptionList(
    [
      ["Domains", dataset.domains?.join(", ")],
      ["Labels from", dataset.labels_from],
      ["Split from", dataset.split_from],
    ],
    "dl.stack",
  ),
  dataset.notes.map((note) => renderNotice("info", renderInlineCode(note))),
];

export function renderClassTable(dataset) {
  const columns = [
    { title: "Class", cell: (name) => h("span", name), className: "name" },
    { title: "Training", cell: (_, index) => formatInteger(dataset.train_counts[index]), className: "number" },
    { title: "Test", cell: (_, index) => formatInteger(dataset.test_counts[index]), className: "number" },
  ];
  return h(".long", { tabIndex: 0 }, renderTable("Classes", getClassNames(dataset), columns));
}
