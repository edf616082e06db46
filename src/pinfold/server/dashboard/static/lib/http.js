// Requests to the server, and its errors.

export class ApiError extends Error {
  constructor(status, code, message) {
    super(message);
    Object.assign(this, { status, code });
  }
}

const CLOCK_TOLERANCE_MS = 5000;
let clockOffset = 0;

/** The time on the server, whose deadlines this computer's clock may disagree with. */
export const now = () => Date.now() + clockOffset;

export async function send(secret, method, path, { query = {}, body, signal } = {}) {
  const url = new URL(path, location.origin);
  for (const [name, values] of Object.entries(query)) {
    for (const value of [values ?? []].flat()) url.searchParams.append(name, value);
  }
  const headers = { Authorization: `Bearer ${secret}` };
  if (body && !(body instanceof Blob)) {
    headers["Content-Type"] = "application/json";
    body = JSON.stringify(body);
  }
  let response;
  try {
    response = await fetch(url, { method, headers, body, signal, cache: "no-store" });
  } catch (error) {
    if (signal?.aborted) throw error;
    throw new ApiError(0, "unreachable", "The server cannot be reached.");
  }
  const offset = Date.parse(response.headers.get("Date")) - Date.now();
  clockOffset = Math.abs(offset) > CLOCK_TOLERANCE_MS ? offset : 0;
  if (response.ok) return response;
  const { error } = await response.json().catch(() => ({}));
  const message = error?.message ?? `The server, or a proxy, answered ${response.status}.`;
  throw new ApiError(response.status, error?.code, message);
}
