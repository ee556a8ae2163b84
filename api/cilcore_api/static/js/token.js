// Token storage. A token from a URL stays in the tab's sessionStorage until it is validated, so that a read-only or
// expired link never overwrites the user's token. The user's token is in localStorage, shared by all tabs, and takes
// precedence over share tokens.

const TOKEN_KEY = "cilcore.token";
const USER_KEY = "cilcore.user";
const getShareTokenKey = (experiment) => `${TOKEN_KEY}.${experiment}`;

/** Return the experiment id in the URL. A run id starts with its experiment id. */
const getExperimentIdFromUrl = () => location.hash.match(/^#\/(?:experiments|runs)\/(\w+)/)?.[1];

const TOKEN_LOCATIONS = [
  () => [sessionStorage, TOKEN_KEY],
  () => [localStorage, TOKEN_KEY],
  () => [localStorage, getShareTokenKey(getExperimentIdFromUrl())],
];
const findActiveLocation = () =>
  TOKEN_LOCATIONS.map((getLocation) => getLocation()).find(([storage, key]) => storage.getItem(key) !== null);

export function getToken() {
  const [storage, key] = findActiveLocation() ?? [];
  return storage?.getItem(key) ?? null;
}

export const setPendingToken = (token) => sessionStorage.setItem(TOKEN_KEY, token);

/** Move a validated token from sessionStorage to localStorage. */
export function persistToken({ token, can_write, experiment }) {
  if (sessionStorage.getItem(TOKEN_KEY) !== token) return;
  if (experiment) localStorage.setItem(getShareTokenKey(experiment), token);
  else if (can_write || localStorage.getItem(TOKEN_KEY) === null) {
    // When the user changes, also remove the previous user's share tokens.
    if (![null, token].includes(localStorage.getItem(TOKEN_KEY))) clearTokens();
    localStorage.setItem(TOKEN_KEY, token);
  }
  sessionStorage.removeItem(TOKEN_KEY);
}

/** Remove the active token, so that the next entry of `TOKEN_LOCATIONS` applies. */
export function removeActiveToken() {
  const [storage, key] = findActiveLocation() ?? [];
  storage?.removeItem(key);
}

export function clearTokens() {
  for (const storage of [sessionStorage, localStorage])
    for (const key of Object.keys(storage)) if (key.startsWith(TOKEN_KEY)) storage.removeItem(key);
}

/**
 * Clear sessionStorage (drafts, for example) if `access` is undefined or belongs to another user, and return whether it
 * was cleared. Call only after `persistToken` or `removeActiveToken`.
 */
export function clearStateOfOtherUser(access) {
  const user = access && JSON.stringify([access.role, access.name]);
  if (sessionStorage.getItem(USER_KEY) === user) return false;
  sessionStorage.clear();
  if (user) sessionStorage.setItem(USER_KEY, user);
  return true;
}

/** Return whether the API allows the current user to modify the experiment. */
export const canModifyExperiment = ({ access: { role, name } }, { owner }) =>
  role === "service" || (role === "person" && owner === name);
