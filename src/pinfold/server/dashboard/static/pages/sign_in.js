import { html, useState } from "../lib/html.js";
import { signIn } from "../lib/login.js";
import { Heading, Problem } from "../parts/bits.js";
import { Brand } from "../parts/frame.js";

export function SignIn({ problem }) {
  const [error, setError] = useState();
  function submit(event) {
    event.preventDefault();
    signIn(new FormData(event.target).get("token").trim()).catch(setError);
  }
  return html`<main class="sign-in">
    <${Brand} />
    <${Heading} title="Sign in" />
    <${Problem} error=${error ?? problem} />
    <p>This command opens the dashboard, signed in:</p>
    <pre><code>pinfold ui</code></pre>
    <form onSubmit=${submit}>
      <div class="field">
        <label for="token">Or paste a token</label>
        <input id="token" name="token" type="password" required autocomplete="off" />
        <small>The browser keeps only a login, which lasts 12 hours.</small>
      </div>
      <button class="primary">Sign in</button>
    </form>
  </main>`;
}
