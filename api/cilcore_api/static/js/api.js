// Client of the /v1 API. All requests use fetch with an Authorization header, so the token is never in a URL.

import { getToken } from "./token.js";

export class ApiError extends Error {
  /** `detail` is a message or, for status 422, a list of field errors. `status` is 0 if there was no response. */
  constructor(status, detail) {
    const fieldErrors = Array.isArray(detail)
      ? detail.map(({ loc, msg }) => ({ field: loc.join("."), message: msg }))
      : [];
    super(fieldErrors.map(({ field, message }) => (field ? `${field}: ${message}` : message)).join("; ") || detail);
    Object.assign(this, { status, fieldErrors, isUnavailable: [0, 502, 503, 504].includes(status) });
  }
}

/** Append `query` to `path`. An array repeats its parameter, and empty values are omitted. */
export function appendQuery(path, query = {}) {
  const pairs = Object.entries(query).flatMap(([name, values]) => [values].flat().map((value) => [name, value]));
  const queryString = new URLSearchParams(pairs.filter(([, value]) => (value ?? "") !== "")).toString();
  return queryString ? `${path}?${queryString}` : path;
}

function buildHeaders(headers) {
  try {
    return new Headers({ ...headers, Authorization: `Bearer ${getToken()}` });
  } catch {
    throw new ApiError(401, "the token has characters that no token has");
  }
}

export async function sendRequest(path, { query, headers, ...options } = {}) {
  const throwUnavailable = () => {
    options.signal?.throwIfAborted();
    throw new ApiError(0, "the service is not answering");
  };
  const request = { ...options, headers: buildHeaders(headers) };
  const response = await fetch(appendQuery(`v1${path}`, query), request).catch(throwUnavailable);
  // The connection can also close while the body is being read.
  for (const method of ["json", "blob"]) {
    const readBody = response[method].bind(response);
    response[method] = () => readBody().catch(throwUnavailable);
  }
  if (response.ok) return response;
  if (response.status === 401 && path !== "/access") dispatchEvent(new Event("unauthorized"));
  const body = await response.json().catch(() => ({}));
  throw new ApiError(response.status, body.detail ?? `the service answered with status ${response.status}`);
}

export const getJson = async (path, query, signal) => (await sendRequest(path, { query, signal })).json();

/** POST `payload`: a plain object is sent as JSON; for a string or a file, set Content-Type in `headers`. */
export async function postJson(path, payload, { headers, ...options } = {}) {
  const body = payload?.constructor === Object ? JSON.stringify(payload) : payload;
  headers = { "Content-Type": "application/json", ...headers };
  return (await sendRequest(path, { ...options, method: "POST", body, headers })).json();
}

export const sendDelete = (path, query) => sendRequest(path, { method: "DELETE", query });

/** Return a random Idempotency-Key header. `crypto.randomUUID` is unavailable over plain HTTP. */
export const createIdempotencyHeader = () => ({
  "Idempotency-Key": crypto.getRandomValues(new Uint32Array(4)).join("-"),
});

export const getExperimentPath = (id, ...segments) => ["/experiments", encodeURIComponent(id), ...segments].join("/");
export const getDatasetPath = (name, ...segments) => ["/datasets", encodeURIComponent(name), ...segments].join("/");
export const getRunPath = (id, ...segments) => ["/runs", encodeURIComponent(id), ...segments].join("/");
