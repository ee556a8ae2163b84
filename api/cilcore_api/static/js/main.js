// Entry point: validates the token and routes the URL fragment to a page.

import { getExperimentPath, getJson } from "./api.js";
import { renderDatasetListPage, renderDatasetPage } from "./datasets/page.js";
import { h, replaceContent } from "./dom.js";
import { renderExperimentPage } from "./experiment/page.js";
import { renderFormPage } from "./form/page.js";
import { renderHomePage } from "./home.js";
import { POLL_INTERVAL_MS } from "./polling.js";
import { renderRunPage } from "./run/page.js";
import { renderSignInPage } from "./signin.js";
import { themeButton } from "./theme.js";
import {
  clearStateOfOtherUser,
  clearTokens,
  getToken,
  persistToken,
  removeActiveToken,
  setPendingToken,
} from "./token.js";
import { renderEmptyState, renderErrorState, renderSkeleton } from "./ui/states.js";
import { buildHref, View } from "./view.js";

const ROUTES = [
  [/^\/$/, renderHomePage],
  [/^\/new$/, renderFormPage],
  [/^\/datasets$/, renderDatasetListPage],
  [/^\/datasets\/([^/]+)$/, renderDatasetPage],
  [/^\/experiments\/([\w-]+)(?:\/(runs|trials|spec|log))?$/, renderExperimentPage],
  [/^\/runs\/([\w-]+)$/, renderRunPage],
];
const mainElement = document.getElementById("main");
let currentView;
let cachedAccess;

/**
 * Return the `/access` response of the first valid token, or undefined if there is none. A share token redirects to its
 * experiment if the URL names no experiment that it covers.
 */
async function resolveAccess(view) {
  for (let token = getToken(); token !== null && !view.signal.aborted; token = getToken()) {
    try {
      if (cachedAccess?.token !== token) cachedAccess = { token, ...(await getJson("/access", {}, view.signal)) };
      persistToken(cachedAccess);
      if (cachedAccess.experiment && getToken() === null)
        view.replaceUrl({}, getExperimentPath(cachedAccess.experiment));
      if (getToken() === token) return cachedAccess;
    } catch (error) {
      if (error.status !== 401) throw error;
      removeActiveToken();
    }
  }
}

function renderTopbar({ access, path }) {
  const renderLink = (href, label, isCurrent) => h("a", { href, "aria-current": isCurrent ? "page" : null }, label);
  const signOut = () => {
    clearTokens();
    clearStateOfOtherUser(undefined);
    loadPage();
  };
  const isDatasetsPage = path.startsWith("/datasets");
  const items = [
    renderLink("#/", "Experiments", !isDatasetsPage),
    renderLink("#/datasets", "Datasets", isDatasetsPage),
  ];
  document.getElementById("brand").href = buildHref(access?.experiment ? getExperimentPath(access.experiment) : "/");
  replaceContent(document.getElementById("navigation"), access && !access.experiment && items);
  replaceContent(
    document.getElementById("account"),
    access && !access.can_write && h("span.badge", "Read-only"),
    access?.role === "person" && h("span.badge.user", access.name),
    themeButton,
    access && h("button.quiet", { onclick: signOut }, "Sign out"),
  );
}

async function renderRoute(view) {
  const { token: urlToken, ...query } = view.query;
  if (urlToken) {
    setPendingToken(urlToken);
    view.replaceUrl(query);
  }
  const hadToken = getToken() !== null;
  view.access = await resolveAccess(view);
  view.signal.throwIfAborted();
  if (clearStateOfOtherUser(view.access)) replaceContent(document.getElementById("toasts"));
  renderTopbar(view);
  if (!view.access) return renderSignInPage(view, hadToken);
  const [pattern, renderPage] = ROUTES.find(([pattern]) => pattern.test(view.path)) ?? [];
  if (renderPage) return renderPage(view, ...view.path.match(pattern).slice(1));
  return h(".card", renderEmptyState("There is no such page", h("a", { href: "#/" }, "See all experiments")));
}

function renderPageError(view, error) {
  if (error.isUnavailable) setTimeout(() => view.reloadPage(), POLL_INTERVAL_MS);
  return h(".card", renderErrorState(error, loadPage));
}

async function loadPage() {
  const previousView = currentView;
  const view = new View();
  currentView = view;
  const hasNavigated = previousView && previousView.path !== view.path;
  previousView?.close();
  view.setTitle("Dashboard");
  const skeletonTimer = setTimeout(
    () => view.signal.aborted || replaceContent(mainElement, h(".card", renderSkeleton())),
    200,
  );
  const page = await renderRoute(view).catch((error) => renderPageError(view, error));
  clearTimeout(skeletonTimer);
  if (view.signal.aborted) return;
  if (hasNavigated) mainElement.focus({ preventScroll: true });
  replaceContent(mainElement, page);
  mainElement.querySelector("[autofocus]")?.focus();
  if (hasNavigated) scrollTo(0, 0);
}

addEventListener("hashchange", loadPage);
addEventListener("reloadpage", loadPage);
// Another tab may sign in or out, including while this page is in the back-forward cache.
const reloadIfTokenChanged = () => getToken() !== (currentView.access?.token ?? null) && loadPage();
addEventListener("storage", reloadIfTokenChanged);
addEventListener("pageshow", ({ persisted }) => persisted && reloadIfTokenChanged());
addEventListener("unauthorized", () => {
  cachedAccess = undefined;
  loadPage();
});
document.getElementById("skip").onclick = () => mainElement.focus();
loadPage();
