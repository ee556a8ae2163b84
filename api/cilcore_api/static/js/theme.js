// Light or dark theme. Follows the system setting unless the user overrides it.

import { h } from "./dom.js";

const THEME_KEY = "cilcore.theme";
const darkSchemeQuery = matchMedia("(prefers-color-scheme: dark)");
const isDarkTheme = () => (localStorage.getItem(THEME_KEY) ?? (darkSchemeQuery.matches ? "dark" : "light")) === "dark";

export const themeButton = h("button.quiet.theme", { onclick: toggleTheme });

function toggleTheme() {
  if (isDarkTheme() === darkSchemeQuery.matches) localStorage.setItem(THEME_KEY, isDarkTheme() ? "light" : "dark");
  else localStorage.removeItem(THEME_KEY);
  applyTheme();
}

function applyTheme() {
  document.documentElement.dataset.theme = isDarkTheme() ? "dark" : "light";
  themeButton.title = themeButton.ariaLabel = `Switch to the ${isDarkTheme() ? "light" : "dark"} theme`;
}

darkSchemeQuery.addEventListener("change", applyTheme);
applyTheme();
