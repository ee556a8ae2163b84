// Share dialog: creates and revokes read-only links to one experiment. A link includes the current view's query.

import { getExperimentPath, getJson, postJson, sendDelete } from "../api.js";
import { h, replaceContent } from "../dom.js";
import { formatDateTime } from "../format.js";
import { canModifyExperiment } from "../token.js";
import { buildHref } from "../view.js";
import { openDialog, renderActionButton, renderField } from "./controls.js";
import { showToast } from "./states.js";
import { renderTable } from "./table.js";

function renderCopyableLink(href) {
  const input = h("input", { value: href, readOnly: true, onfocus: () => input.select() });
  const copyLink = async () => {
    input.select();
    if (navigator.clipboard) await navigator.clipboard.writeText(href);
    else document.execCommand("copy"); // The Clipboard API is unavailable over plain HTTP.
    showToast("Copied the link.");
  };
  return h(".repeated", renderField("Read-only link", input), renderActionButton("Copy", copyLink, "button.primary"));
}

async function openShareDialog(view, { id }) {
  const newLinkContainer = h("div");
  const linkListContainer = h("div");
  let createdLink;

  const renderTokenStart = (shareLink) => [
    h("code", `share-${shareLink.id}`),
    shareLink.id === createdLink?.id && [" ", h("span.badge", "New")],
  ];

  async function showLinks() {
    const { items } = await getJson("/tokens", { experiment: id, limit: 1000 });
    const columns = [
      { title: "Token", cell: renderTokenStart },
      { title: "Link made", cell: ({ created_at, name }) => formatDateTime(created_at) + (name ? ` by ${name}` : "") },
      {
        title: "",
        cell: (shareLink) => renderActionButton("Revoke", () => revokeLink(shareLink), "button.link"),
        className: "number",
      },
    ];
    replaceContent(linkListContainer, items.length > 0 && renderTable("Links", items, columns));
    if (!items.some((shareLink) => shareLink.id === createdLink?.id))
      replaceContent(newLinkContainer, renderActionButton("Make a new link", createLink));
    return items;
  }

  async function createLink() {
    createdLink = await postJson(getExperimentPath(id, "share"));
    replaceContent(
      newLinkContainer,
      renderCopyableLink(new URL(buildHref(view.path, { ...view.query, token: createdLink.token }), location).href),
    );
    await showLinks();
  }

  const revokeLink = (shareLink) => sendDelete(`/tokens/${shareLink.id}`).then(showLinks);
  if (!(await showLinks()).length) await createLink();
  const description =
    "A link opens this view. Whoever has it can read this experiment, its images and its models, and no other. A link ends with its token, whose first characters are listed here.";
  openDialog(view, {
    title: "Share this experiment",
    body: [h("p.muted", description), newLinkContainer, linkListContainer],
  });
}

export const renderShareButton = (view, experiment) =>
  canModifyExperiment(view, experiment) && renderActionButton("Share", () => openShareDialog(view, experiment));
