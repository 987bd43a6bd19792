// oidc-provider on loopback. It prints its address, and the tests manage its people and behaviour under /test.
import { createServer } from "node:http";
import { json } from "node:stream/consumers";
import Provider from "oidc-provider";

const server = createServer();
await new Promise((listening) => server.listen(0, "127.0.0.1", listening));
const issuer = `http://127.0.0.1:${server.address().port}`;
const people = {}, behaviour = { idTokenSeconds: 3600, refresh: true, userinfo: true, down: false };
const callbacks = process.argv.slice(2);
console.log(issuer);

const provider = new Provider(issuer, {
  clients: [
    {
      client_id: "twogear",
      client_secret: "the client's secret",
      redirect_uris: callbacks,
      grant_types: ["authorization_code", "refresh_token"],
    },
  ],
  claims: {
    email: ["email", "email_verified"],
    profile: ["tenant", "realm_access", "https://example.com/groups"],
    roles: ["roles"],
  },
  conformIdTokenClaims: false,
  pkce: { required: () => true },
  rotateRefreshToken: true,
  issueRefreshToken: () => behaviour.refresh,
  features: { devInteractions: { enabled: false } },
  ttl: { IdToken: () => Math.max(behaviour.idTokenSeconds, 1) },
  findAccount: (_, sub) => people[sub] && { accountId: sub, claims: () => ({ ...people[sub], sub }) },
});
const serve = provider.callback();

async function signIn(request, response, accountId) {
  const { params } = await provider.interactionDetails(request, response);
  const grant = new provider.Grant({ accountId, clientId: params.client_id });
  grant.addOIDCScope(params.scope);
  await provider.interactionFinished(request, response, { login: { accountId }, consent: { grantId: await grant.save() } });
}

const now = Date.now;
server.on("request", async (request, response) => {
  const { pathname, searchParams } = new URL(request.url, issuer);
  if (pathname.startsWith("/test/")) {
    Object.assign(pathname === "/test/people" ? people : behaviour, await json(request));
    // A token that has expired when it is issued comes from a clock that is behind.
    Date.now = () => now() + 1000 * Math.min(behaviour.idTokenSeconds, 0);
    response.end();
  } else if (behaviour.down || (pathname === "/me" && !behaviour.userinfo)) {
    response.writeHead(behaviour.down ? 503 : 403).end();
  } else if (!pathname.startsWith("/interaction/")) {
    serve(request, response);
  } else if (searchParams.has("account")) {
    await signIn(request, response, searchParams.get("account"));
  } else {
    response.writeHead(200, { "Content-Type": "text/html" });
    response.end('<form><label>Account <input name="account"></label><button>Continue</button></form>');
  }
});
