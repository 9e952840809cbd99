// The HTTP client of the /page/ routes. It sends the bearer token, and retries after status 401 or 503.

import { getElement, waitForClose } from "./dom.js";

export const UNREACHABLE_MESSAGE = "The server can't be reached. Nothing is changed until it is back.";
export class ConflictError extends Error {}
const RETRY_DELAY_MS = 1000;
let pendingTokenPrompt = null;

async function sendRequest(method, path, body) {
  const token = sessionStorage.token;
  const isJson = body !== undefined && !(body instanceof FormData);
  const headers = { ...(isJson && { "Content-Type": "application/json" }), ...(token && { Authorization: `Bearer ${token}` }) };
  const response = await fetch(`/page/${path}`, { method, headers, body: isJson ? JSON.stringify(body) : body }).catch(() => {
    throw new Error(UNREACHABLE_MESSAGE);
  });
  if (response.ok) return response;
  if (response.status === 503) {
    await new Promise((resolve) => setTimeout(resolve, RETRY_DELAY_MS));
  } else if (response.status === 401) {
    // Concurrent requests share one prompt. If the token has changed since this request, it is retried at once.
    if (token === sessionStorage.token) await (pendingTokenPrompt ??= promptForToken(Boolean(token)));
  } else {
    const message = (await response.json().catch(() => ({}))).error ?? `The server returned status ${response.status}.`;
    throw response.status === 409 ? new ConflictError(message) : new Error(message);
  }
  return sendRequest(method, path, body);
}

async function promptForToken(wasRejected) {
  getElement("wrong-token").hidden = !wasRejected;
  getElement("token").value = "";
  getElement("sign-in").showModal();
  await waitForClose(getElement("sign-in"));
  // A header value is a byte string, and the server compares it with the token's UTF-8 encoding.
  sessionStorage.token = String.fromCharCode(...new TextEncoder().encode(getElement("token").value));
  pendingTokenPrompt = null;
}

const parseResponse = async (response) => (response.status === 204 ? null : response.json());

export const getJson = (path) => sendRequest("GET", path).then(parseResponse);
export const postJson = (path, body = {}) => sendRequest("POST", path, body).then(parseResponse);
export const postForm = (path, form) => sendRequest("POST", path, form).then(parseResponse);
export const deleteResource = (path) => sendRequest("DELETE", path);

// An <img> can't send the Authorization header, so files are fetched as blobs.
export async function fetchObjectUrl(path, method = "GET") {
  return URL.createObjectURL(await (await sendRequest(method, path)).blob());
}
