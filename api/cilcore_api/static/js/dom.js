// DOM builders. Strings always become text nodes, so user data is never parsed as HTML.

const flattenChildren = (children) => children.flat(Infinity).filter((child) => child || child === 0);
const isPlainObject = (value) => value?.constructor === Object;

/** Create an element, hyperscript style: `h("a.button", { href, onclick }, "Open")`. The properties are optional. */
export function h(selector, ...children) {
  const [tag, ...classes] = selector.split(".");
  const element = document.createElement(tag || "div");
  element.classList.add(...classes);
  const properties = isPlainObject(children[0]) ? children.shift() : {};
  element.append(...flattenChildren(children));
  for (const [name, value] of Object.entries(properties)) {
    if (value === undefined || value === null) continue;
    if (name === "style") Object.entries(value).forEach((rule) => element.style.setProperty(...rule));
    else if (name.includes("-") || name === "list") element.setAttribute(name, value);
    else element[name] = value;
  }
  return element;
}

/** Create an SVG element. */
export function svg(tag, { style = {}, ...attributes }, ...children) {
  const element = document.createElementNS("http://www.w3.org/2000/svg", tag);
  Object.entries(attributes).forEach((attribute) => element.setAttribute(...attribute));
  Object.assign(element.style, style);
  element.append(...flattenChildren(children));
  return element;
}

/** Replace the children of `parent`. Nodes with the same `data-key` retain focus, open state and scroll offset. */
export function replaceContent(parent, ...children) {
  const findKeyedNodes = () => [...parent.querySelectorAll("[data-key]")];
  const getNodeState = (node) => ({
    isFocused: node === document.activeElement,
    open: node.open,
    scrollLeft: node.scrollLeft,
  });
  const stateByKey = new Map(findKeyedNodes().map((node) => [node.dataset.key, getNodeState(node)]));
  parent.replaceChildren(...flattenChildren(children));
  for (const node of findKeyedNodes()) {
    const { isFocused, open, scrollLeft } = stateByKey.get(node.dataset.key) ?? {};
    if (open) node.open = true;
    if (scrollLeft) node.scrollLeft = scrollLeft;
    if (isFocused) node.focus({ preventScroll: true });
  }
  return parent;
}

/** Add an event listener that is removed when `signal` aborts. */
export const addListener = (target, event, signal, listener) => target.addEventListener(event, listener, { signal });
