// Sign-in page.

import { h, replaceContent } from "./dom.js";
import { setPendingToken } from "./token.js";
import { renderField } from "./ui/controls.js";
import { renderInlineCode, renderNotice } from "./ui/states.js";

export function renderSignInPage(view, wasTokenRejected) {
  view.setTitle("Sign in");
  const input = h("input", { type: "password", required: true, autofocus: true, autocomplete: "current-password" });
  const rejection = "The service did not accept that token. It may be incomplete, revoked or of another service.";
  const errorContainer = h("div", wasTokenRejected && renderNotice("error", rejection));
  const signIn = (token) => {
    setPendingToken(token);
    view.reloadPage();
  };
  const onsubmit = (event) => {
    event.preventDefault();
    const text = input.value.trim();
    if (!/^https?:\/\//i.test(text)) return signIn(text);
    const [, path = "/", queryString] = text.match(/#([^?]*)\??(.*)$/) ?? [];
    const { token, ...query } = Object.fromEntries(new URLSearchParams(queryString));
    if (!token) return replaceContent(errorContainer, renderNotice("error", "That link contains no token."));
    // A link to the home page only signs in, so the requested page opens.
    if (path !== "/") view.replaceUrl(query, path);
    signIn(token);
  };
  return h(
    "form.card.signin.stack",
    { onsubmit },
    h("h1", "Sign in"),
    h(
      "p.muted",
      renderInlineCode(
        "Paste the link that `cil link` prints, or a token: `CIL_TOKEN`, or the file `token` in `CIL_HOME`.",
      ),
    ),
    errorContainer,
    renderField("Token", input),
    h("button.primary", "Sign in"),
  );
}
