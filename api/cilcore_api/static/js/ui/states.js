// Loading, empty and error states, notices and toasts.

import { h } from "../dom.js";
import { capitalizeText } from "../format.js";

/** Render the backtick spans of an API message as `<code>` elements. */
export const renderInlineCode = (text) =>
  text.split(/`([^`]+)`/).map((part, index) => (index % 2 ? h("code", part) : part));
export const formatSentence = (text) => capitalizeText(text) + (/[.?!]$/.test(text) ? "" : ".");

export const renderSkeleton = () => h(".skeleton", { role: "status", "aria-label": "Loading" }, h("i"), h("i"), h("i"));
export const renderEmptyState = (title, hint) => h(".empty", h("strong", title), hint && h("p.muted", hint));

/** `level` is "info", "warning" or "error". */
export const renderNotice = (level, ...content) =>
  h(`.notice.${level}`, { role: level === "error" ? "alert" : null }, content);

export const renderErrorMessage = (error) =>
  renderInlineCode(error.fieldErrors?.length ? error.message : formatSentence(error.message));

export function renderErrorState(error, onRetry) {
  if (error.status === undefined && error.name !== "AbortError") console.error(error);
  const isNotFound = error.status === 404;
  return h(
    ".empty",
    { role: "alert" },
    h("strong", isNotFound ? "Not found" : "This could not be loaded"),
    h("p.muted", renderErrorMessage(error)),
    isNotFound ? h("a", { href: "#/" }, "See all experiments") : h("button", { onclick: () => onRetry() }, "Try again"),
  );
}

export function showToast(content, level = "info") {
  const toast = document.getElementById("toasts").appendChild(renderNotice(level, content));
  setTimeout(() => toast.remove(), level === "error" ? 10000 : 4000);
}
