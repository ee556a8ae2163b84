// The dataset list page, and the page of one dataset with sample images of each class.

import { getDatasetPath, sendDelete } from "../api.js";
import { h } from "../dom.js";
import { formatBytes, formatInteger } from "../format.js";
import { openDialog, renderActionButton } from "../ui/controls.js";
import { CLASSES_PER_GRID, createImageGridLoader, renderImageGrid } from "../ui/image-grids.js";
import { renderCard, renderPanel } from "../ui/panel.js";
import { renderEmptyState, renderErrorMessage, renderInlineCode } from "../ui/states.js";
import { getPageOffset, renderPagination, renderTable } from "../ui/table.js";
import { buildHref, navigateTo } from "../view.js";
import { formatImageShape, formatTotal, getClassNames, renderClassTable, renderDatasetSummary } from "./summary.js";
import { renderUploadCard } from "./upload.js";

const loadDatasets = async (view) => (await view.loadCached("/datasets", { limit: 1000, include_unnamed: true })).items;
/** Stored content that no name references is listed under its hash. */
const isUnnamed = ({ name, hash }) => name === hash;
const formatDatasetName = (dataset) =>
  isUnnamed(dataset) ? `${dataset.former_names.join(", ") || dataset.hash} (replaced)` : dataset.name;
const renderBuiltInBadge = (dataset) => dataset.built_in && h("span.badge", "Built in");

const renderDatasetTable = (datasets) =>
  renderTable("Datasets", datasets, [
    {
      title: "Name",
      cell: (row) => h("a", { href: buildHref(getDatasetPath(row.name)) }, formatDatasetName(row)),
      className: "name",
    },
    { title: "", cell: renderBuiltInBadge, className: "wide" },
    { title: "Classes", cell: ({ labels }) => formatInteger(labels.length), className: "number" },
    { title: "Domains", cell: ({ domains }) => domains && formatInteger(domains.length), className: "number wide" },
    { title: "Training", cell: ({ train_counts }) => formatTotal(train_counts), className: "number" },
    { title: "Test", cell: ({ test_counts }) => formatTotal(test_counts), className: "number wide" },
    { title: "Images", cell: formatImageShape, className: "number" },
  ]);

export function renderDatasetListPage(view) {
  view.setTitle("Datasets");
  return [
    h(".heading", h("h1", "Datasets")),
    renderPanel(view, { load: () => loadDatasets(view), render: renderDatasetTable }),
    view.access.can_write && renderUploadCard(view),
  ];
}

async function confirmDeletion(view, { name }) {
  const { note, freed_bytes } = await (await sendDelete(getDatasetPath(name), { dry_run: true })).json();
  const body = h("p", "Deleting ", h("strong", name), ` frees ${formatBytes(freed_bytes)}. `, renderInlineCode(note));
  const onConfirm = () => sendDelete(getDatasetPath(name)).then(() => navigateTo("/datasets"));
  openDialog(view, {
    title: "Delete this dataset?",
    body,
    confirmLabel: "Delete for good",
    isDestructive: true,
    onConfirm,
  });
}

function renderSamplesPanel(view, dataset) {
  const loadImageGrid = createImageGridLoader(view);
  const getOffset = () => getPageOffset(view, CLASSES_PER_GRID);
  const load = () => loadImageGrid(getDatasetPath(dataset.name, "samples.png"), { offset: getOffset() });
  const render = (grid) =>
    grid.notFoundError
      ? renderEmptyState("The images cannot be shown", renderErrorMessage(grid.notFoundError))
      : [
          h(".image-grids", renderImageGrid("Training images", grid, getClassNames(dataset).slice(getOffset()))),
          renderPagination(view, dataset.labels.length, CLASSES_PER_GRID),
        ];
  return renderPanel(view, { title: "Samples", hint: "A row for each class.", load, render });
}

export async function renderDatasetPage(view, encodedName) {
  const dataset = (await loadDatasets(view)).find(({ name }) => name === decodeURIComponent(encodedName));
  if (!dataset)
    return h(".card", renderEmptyState("There is no such dataset", h("a", { href: "#/datasets" }, "See all datasets")));
  view.setTitle(formatDatasetName(dataset));
  const actions = [
    view.access.role === "service" && renderActionButton("Delete", () => confirmDeletion(view, dataset)),
    !isUnnamed(dataset) &&
      h("a.button.primary", { href: buildHref("/new", { dataset: dataset.name }) }, "New experiment"),
  ];
  const titleBlock = h(
    "div",
    h(".row", h("h1", formatDatasetName(dataset)), renderBuiltInBadge(dataset)),
    h("code.muted", dataset.hash),
  );
  return [
    h(".heading", titleBlock, h(".row", view.access.can_write && actions)),
    renderCard({}, renderDatasetSummary(dataset)),
    h(".two-columns", renderSamplesPanel(view, dataset), renderCard({ title: "Classes" }, renderClassTable(dataset))),
  ];
}
