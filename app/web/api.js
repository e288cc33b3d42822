// Requests to the service. Paths are relative, so the pages work under any prefix.

import { h } from "./dom.js";

const KEY = "lowerdeck-api-key";
export const key = { get: () => localStorage.getItem(KEY) ?? "", set: (secret) => localStorage.setItem(KEY, secret) };
const authorization = () => (key.get() ? { Authorization: `Bearer ${key.get()}` } : {});

function failure(status, body) {
  const error = Object.assign(new Error(body?.detail ?? `The server answered ${status || "nothing"}.`), { status });
  if (status === 401) dispatchEvent(new CustomEvent("needs-key", { detail: error }));
  return error;
}

export async function request(path, init = {}) {
  const response = await fetch(path, { ...init, headers: authorization() });
  if (!response.ok) throw failure(response.status, await response.json().catch(() => null));
  return response;
}

export const json = async (path, init) => (await request(path, init)).json();
export const post = (path, body) => json(path, { method: "POST", body });

export function form(fields) {
  const data = new FormData();
  for (const [name, value] of Object.entries(fields)) if (value) data.append(name, value);
  return data;
}

// fetch can't report an upload's progress.
export function upload(path, body, onProgress) {
  return new Promise((resolve, reject) => {
    const call = Object.assign(new XMLHttpRequest(), { responseType: "json" });
    call.open("POST", path);
    for (const [name, value] of Object.entries(authorization())) call.setRequestHeader(name, value);
    call.upload.onprogress = (event) => onProgress(event.loaded / event.total);
    call.onloadend = () => (call.status >= 200 && call.status < 300 ? resolve(call.response) : reject(failure(call.status, call.response)));
    call.send(body);
  });
}

// Asks again until `show` returns true or the page is left, through restarts of the service.
export async function poll(path, signal, show) {
  for (let isFirst = true; !signal.aborted; isFirst = false) {
    try {
      if (await show(await json(path, { signal }))) return;
    } catch (error) {
      if (isFirst || (error.status && error.status < 500)) throw error;
    }
    await new Promise((resume) => setTimeout(resume, 400));
  }
}

// A plain link can't carry the key.
export function download(path, name, text = name) {
  async function withKey(event) {
    if (!key.get()) return;
    event.preventDefault();
    const url = URL.createObjectURL(await (await request(path)).blob());
    h("a", { href: url, download: name }).click();
    setTimeout(() => URL.revokeObjectURL(url), 60_000);
  }
  return h("a", { href: path, download: name, onclick: withKey }, text);
}
