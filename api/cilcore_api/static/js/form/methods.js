// Loads the methods and components that an arm can use.

/** Return the entries of /v1/methods, plus the value that disables rebalancing. */
export async function loadMethods(view) {
  const { items } = await view.loadCached("/methods", { limit: 1000 });
  return [{ role: "rebalance", name: "none" }, ...items];
}
