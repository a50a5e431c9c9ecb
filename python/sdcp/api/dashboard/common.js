// Calls to the server, and elements. Strings become text nodes, never markup.

const KEY_ITEM = "sdcp-api-key";

export const byId = (id) => document.getElementById(id);

export const percent = (share) => (Number.isFinite(share) ? `${Math.round(100 * share)}%` : "–");

export function element(tag, className, ...children) {
  const made = document.createElement(tag);
  made.className = className;
  made.append(...children);
  return made;
}

export const hasKey = () => sessionStorage.getItem(KEY_ITEM) !== null;

export const keepKey = (key) => sessionStorage.setItem(KEY_ITEM, key);

/** A GET, or a POST if there is a body. A refusal is thrown with the server's message. */
export async function call(path, { body, signal } = {}) {
  const headers = { "content-type": "application/json" };
  if (hasKey()) headers.authorization = `Bearer ${sessionStorage.getItem(KEY_ITEM)}`;
  const method = body ? "POST" : "GET";
  const response = await fetch(path, { method, headers, signal, body: JSON.stringify(body) });
  if (response.ok) return response;
  const refusal = await response.json().catch(() => ({}));
  const message = refusal.error?.message ?? `status ${response.status}`;
  throw Object.assign(new Error(message), { status: response.status });
}
