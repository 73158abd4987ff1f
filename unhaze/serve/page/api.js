// Requests to the server. XMLHttpRequest is used because fetch cannot report an upload's progress.

const IDLE_TIMEOUT_SECONDS = 90;

let token = "";

export function setToken(value) {
  token = value.trim();
}

export class ApiError extends Error {
  constructor(status, message) {
    super(message);
    this.status = status;
  }
}

/** Resolves to the response's `blob` and a `getHeader` function. With a `body`, the request is a POST. */
export function sendRequest(path, { query = {}, body, signal, onUploadProgress } = {}) {
  const request = new XMLHttpRequest();
  let idleTimer;
  return new Promise((resolve, reject) => {
    // Not XMLHttpRequest.timeout, which would also end a slow upload that is making progress.
    function restartIdleTimer() {
      clearTimeout(idleTimer);
      const error = new ApiError(0, `The server did not answer within ${IDLE_TIMEOUT_SECONDS} seconds.`);
      idleTimer = setTimeout(reject, 1000 * IDLE_TIMEOUT_SECONDS, error);
    }

    signal?.throwIfAborted();
    // A server's token is printable ASCII, and setRequestHeader throws on most other characters.
    if (/[^ -~]/.test(token)) throw new ApiError(401, "The token is not printable ASCII.");
    request.open(body ? "POST" : "GET", `${path}?${new URLSearchParams(query)}`);
    request.responseType = "blob";
    if (token) request.setRequestHeader("Authorization", `Bearer ${token}`);
    request.onprogress = restartIdleTimer;
    request.upload.onprogress = (event) => {
      restartIdleTimer();
      onUploadProgress?.(event.loaded / event.total);
    };
    request.onerror = () => reject(new ApiError(0, "The server cannot be reached."));
    request.onload = async () => {
      if (request.status === 200) {
        resolve({ blob: request.response, getHeader: (name) => request.getResponseHeader(name) });
      } else {
        reject(new ApiError(request.status, await readErrorMessage(request)));
      }
    };
    signal?.addEventListener("abort", () => reject(signal.reason));
    restartIdleTimer();
    request.send(body);
  }).finally(() => {
    clearTimeout(idleTimer);
    if (request.readyState !== XMLHttpRequest.DONE) request.abort();
  });
}

export async function getJson(path, signal) {
  const { blob } = await sendRequest(path, { signal });
  return JSON.parse(await blob.text());
}

async function readErrorMessage(request) {
  const fallback = `The server answered with status ${request.status}.`;
  try {
    return JSON.parse(await request.response.text()).error ?? fallback;
  } catch {
    return fallback; // a reverse proxy's own error page
  }
}
