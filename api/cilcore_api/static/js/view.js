// State of one page view: its path and query, which are stored in the URL fragment, and its cached API responses.

import { appendQuery, getJson } from "./api.js";

export const buildHref = (path, query) => `#${appendQuery(path, query)}`;
export const navigateTo = (path, query) => location.assign(buildHref(path, query));

export class View {
  #responseCache = new Map();
  #subscribers = [];
  #abortController = new AbortController();

  constructor() {
    const [, path, query] = location.hash.match(/^#?([^?]*)\??(.*)$/s);
    this.path = path || "/";
    this.query = Object.fromEntries(new URLSearchParams(query));
    this.signal = this.#abortController.signal;
  }

  /** Apply `changes` to the query and push a history entry. An empty value removes its parameter. */
  updateQuery(changes) {
    for (const [name, value] of Object.entries(changes)) {
      if ((value ?? "") === "") delete this.query[name];
      else this.query[name] = String(value);
    }
    history.pushState(null, "", buildHref(this.path, this.query));
    this.#notifySubscribers();
  }

  /** GET `path`, and cache the response by URL until `refreshData`. Errors are not cached. */
  loadCached(path, query) {
    const url = appendQuery(path, query);
    if (!this.#responseCache.has(url)) {
      this.#responseCache.set(url, getJson(path, query, this.signal));
      this.#responseCache.get(url).catch(() => this.#responseCache.delete(url));
    }
    return this.#responseCache.get(url);
  }

  refreshData() {
    this.#responseCache.clear();
    this.#notifySubscribers();
  }

  /** Call `subscriber` now, and after every change of the query or the data. */
  subscribe(subscriber) {
    this.#subscribers.push(subscriber);
    subscriber();
  }

  /** Replace the URL without pushing a history entry or notifying the subscribers. */
  replaceUrl(query, path = this.path) {
    Object.assign(this, { path, query });
    history.replaceState(null, "", buildHref(path, query));
  }

  /** Render the page again from a new `View`, without pushing a history entry. */
  reloadPage(query = this.query) {
    if (this.signal.aborted) return;
    this.replaceUrl(query);
    dispatchEvent(new Event("reloadpage"));
  }

  setTitle(title) {
    document.title = `${title} · cilcore`;
  }

  close() {
    this.#abortController.abort();
  }

  #notifySubscribers() {
    if (!this.signal.aborted) this.#subscribers.forEach((subscriber) => subscriber());
  }
}
