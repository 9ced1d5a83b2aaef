// The client of the server's JSON API.

export class ConnectionError extends Error {}

let signature = "";

async function postJson(endpoint, request, options = {}) {
  try {
    const response = await fetch(`api/${endpoint}`, {
      method: "POST",
      headers: { "Content-Type": "application/json", Authorization: `Bearer ${signature}` },
      body: JSON.stringify(request),
      ...options,
    });
    return { status: response.status, body: await response.json() };
  } catch {
    throw new ConnectionError("poolwarden is not running. This page reconnects when it restarts at this URL.");
  }
}

// The token in the URL's fragment is never sent: the page signs the server's nonce with it.
export async function authenticate() {
  const token = location.hash.slice(1);
  if (!token) return;
  const { body } = await postJson("nonce", {});
  const encoder = new TextEncoder();
  const algorithm = { name: "HMAC", hash: "SHA-256" };
  const key = await crypto.subtle.importKey("raw", encoder.encode(token), algorithm, false, ["sign"]);
  const digest = await crypto.subtle.sign("HMAC", key, encoder.encode(body.nonce));
  signature = Array.from(new Uint8Array(digest), (byte) => byte.toString(16).padStart(2, "0")).join("");
}

export async function callApi(endpoint, request, options) {
  let response = await postJson(endpoint, request, options);
  if (response.status === 403) {
    await authenticate(); // the server restarted between two requests, and has a new nonce
    response = await postJson(endpoint, request, options);
  }
  if (response.status !== 200) throw new Error(response.body.error);
  return response.body;
}
