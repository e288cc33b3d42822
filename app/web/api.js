// Requests to the service. Paths are relative, so the pages work under any prefix.

import { Shared } from "./view.js";

const STORED_KEY = "lowerdeck-api-key";
const PROXY_FAILURES = [502, 503, 504];

export const secret = new Shared(localStorage.getItem(STORED_KEY) ?? "");
export const keyRefusal = new Shared(null); // The service's message, if it rejected the key.

export function setSecret(text) {
  localStorage.setItem(STORED_KEY, text);
  keyRefusal.set(null);
  secret.set(text);
}

// Signing in or out holds for all tabs. A page restored from the browser's history has missed the storage event.
for (const event of ["storage", "pageshow"]) {
  addEventListener(event, () => {
    const stored = localStorage.getItem(STORED_KEY) ?? "";
    if (stored === secret.value) return;
    keyRefusal.set(null);
    secret.set(stored);
  });
}

class Problem extends Error {
  // The status is 0 if nothing answered.
  constructor(status, body) {
    super(body?.detail ?? (status ? `The server answered ${status}.` : "The service can't be reached."));
    this.status = status;
    this.isTransient = status === 0 || status === 429 || status >= 500;
    this.isOutage = status === 0 || (body?.code ? body.code === "database_unavailable" : PROXY_FAILURES.includes(status));
  }
}

function failure(status, body, sentKey) {
  const problem = new Problem(status, body);
  if (status === 401 && sentKey === secret.value) keyRefusal.set(problem.message);
  return problem;
}

const authorization = (key) => (key ? { Authorization: `Bearer ${key}` } : {});

export async function request(path, { key = secret.value, headers, ...init } = {}) {
  let response;
  try {
    response = await fetch(path, { ...init, headers: { ...headers, ...authorization(key) } });
  } catch (error) {
    throw init.signal?.aborted ? error : failure(0);
  }
  if (!response.ok) throw failure(response.status, await response.json().catch(() => null), key);
  return response;
}

export const getJson = async (path, init) => (await request(path, init)).json();
export const getText = async (path, init) => (await request(path, init)).text();
export const post = (path, body, init) => getJson(path, { ...init, method: "POST", body });
export const postJson = (path, body, init) => post(path, new Blob([JSON.stringify(body)], { type: "application/json" }), init);
export const remove = (path) => request(path, { method: "DELETE" });

export function formData(fields) {
  const data = new FormData();
  for (const [name, value] of Object.entries(fields)) {
    if (value) data.append(name, value);
  }
  return data;
}

// Uploads with XMLHttpRequest, because fetch can't report an upload's progress.
export function upload(path, body, { onProgress, signal }) {
  return new Promise((resolve, reject) => {
    const key = secret.value;
    const call = new XMLHttpRequest();
    call.responseType = "json";
    call.open("POST", path);
    for (const [name, value] of Object.entries(authorization(key))) call.setRequestHeader(name, value);
    call.upload.onprogress = (event) => onProgress(event.loaded / event.total);
    call.onloadend = () => {
      if (signal.aborted) reject(signal.reason);
      else if (call.status >= 200 && call.status < 300) resolve(call.response);
      else reject(failure(call.status, call.response, key));
    };
    signal.addEventListener("abort", () => call.abort());
    call.send(body);
  });
}
