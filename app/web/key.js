// Signing in and out. A key is only kept once the service has accepted it.

import { address, go, link } from "./address.js";
import { getJson, keyRefusal, secret, setSecret } from "./api.js";
import { useAction, useResource } from "./loading.js";
import { html, useLayoutEffect, useRef, useShared } from "./view.js";
import { Link } from "./widgets.js";

export function Account() {
  const { data: key } = useResource("v1/key");
  if (useShared(keyRefusal)) return html`<a class="account" href=${link("key")}>Sign in</a>`;
  if (!key?.name) return null;
  return html`<span class="account">Signed in as <strong>${key.name}</strong> <${Link} onClick=${() => setSecret("")}>Sign out<//></span>`;
}

export function KeyPage() {
  const field = useRef();
  const refusal = useShared(keyRefusal);
  useLayoutEffect(() => field.current.focus(), []);

  const signIn = useAction(async () => {
    const typed = field.current.value.trim();
    const key = await getJson("v1/key", { key: typed });
    if (!key.name) return "This service has no keys, so none is needed.";
    setSecret(typed);
    if (address.value.path === "key") go("");
    return undefined;
  });

  return html`
    <h1>Sign in</h1>
    ${refusal && secret.value && html`<p class="card warn">${refusal}</p>`}
    <form onSubmit=${signIn.run}>
      <label>API key<input ref=${field} type="password" autocomplete="off" required pattern=" *[!-~]+ *" /></label>
      <p class="faint">It stays in this browser until you sign out. <code>lowerdeck keys create NAME</code> makes one.</p>
      <button class="primary">Sign in</button>
    </form>`;
}
