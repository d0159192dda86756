// Starts Baton and Chromium for the scenarios. Everything listens on loopback, on free ports.

import { execFileSync, spawn } from "node:child_process";
import { once } from "node:events";
import { createInterface } from "node:readline";
import { setTimeout as sleep } from "node:timers/promises";

import { chromium } from "playwright-core";

const PATIENCE_MS = Number(process.env.PATIENCE_MS ?? 60_000);
const FREE_PORTS = ["--listen", "127.0.0.1:0", "--admin-listen", "127.0.0.1:0"];

/** @import { TestContext } from "node:test" */

export function launchChromium() {
  return chromium.launch({
    executablePath: process.env.CHROMIUM ?? execFileSync("which", ["chromium"], { encoding: "utf8" }).trim(),
    args: ["--disable-gpu", "--disable-quic", "--disable-background-networking", "--disable-component-update", "--disable-sync"],
  });
}

/**
 * Runs the binary until the test ends, and waits for it to name its listeners.
 * @param {TestContext} test
 * @param {string[]} args
 * @param {number} listeners
 */
async function run(test, args, listeners) {
  const binary = process.env.BATON_BINARY ?? "../../target/debug/baton";
  const child = spawn(binary, args, { env: {}, stdio: ["ignore", "pipe", "pipe"] });
  const exited = once(child, "exit");
  const kill = () => child.kill("SIGKILL") && exited;
  test.after(kill);

  const [announcing, other] = args[0] === "serve" ? [child.stderr, child.stdout] : [child.stdout, child.stderr];
  other.resume();
  const urls = [];
  for await (const line of createInterface(announcing)) {
    urls.push(...(line.match(/http:\/\/127\.0\.0\.1:\d+/g) ?? []));
    if (urls.length >= listeners) break;
  }
  announcing.resume();
  if (urls.length < listeners) throw new Error(`baton ${args.join(" ")} did not start`);
  return { urls, kill };
}

/**
 * Runs `baton demo` or `baton serve` until the test ends.
 * @param {TestContext} test
 * @param {string[]} args
 */
export async function startBaton(test, ...args) {
  // Both commands name the inference listener first, and the admin listener second.
  const [inference, admin] = (await run(test, [...args, ...FREE_PORTS], 2)).urls;

  /**
   * @param {string} method
   * @param {string} path
   * @param {object} [body]
   */
  const call = async (method, path, body) => (await fetch(admin + path, { method, body: JSON.stringify(body) })).json();

  /**
   * @param {Record<string, string>} headers
   * @param {object} fields
   */
  const send = (headers, fields) =>
    fetch(`${inference}/v1/chat/completions`, {
      method: "POST",
      headers: { "content-type": "application/json", ...headers },
      body: JSON.stringify({ model: "sim", messages: [{ role: "user", content: "Go on" }], max_tokens: 3, stream: true, ...fields }),
    });

  /** A whole exchange. */
  const chat = async (headers = {}, fields = {}) => (await send(headers, fields)).text();

  /**
   * Starts an answer that outlasts any test.
   * @param {string} id
   */
  const startLongChat = (id) => send({ "x-baton-request-id": id }, { max_tokens: 50_000 });

  /**
   * Adds a simulated engine to the fleet.
   * @param {string} id
   * @param {string} role
   * @param {string[]} flags
   */
  const addEngine = async (id, role, ...flags) => {
    const engine = await run(test, ["sim", "--listen", "127.0.0.1:0", "--role", role, ...flags], 1);
    await call("PUT", `/instances/${id}`, { role, url: engine.urls[0] });
    await eventually(async () => (await call("GET", `/instances/${id}`)).state === "active");
    return engine;
  };

  return { inference, admin, call, chat, startLongChat, addEngine };
}

/**
 * Opens the dashboard. The test fails if the page throws, breaks its content security policy,
 * raises an alert, or asks another origin for anything.
 * @param {TestContext} test
 * @param {import("playwright-core").Browser} browser
 * @param {string} url
 * @param {import("playwright-core").BrowserContextOptions} options
 */
export async function openDashboard(test, browser, url, options = {}) {
  const page = await browser.newPage({ viewport: { width: 1440, height: 900 }, ...options });
  page.setDefaultTimeout(PATIENCE_MS);
  const offences = [];
  page.on("pageerror", (error) => offences.push(error.stack));
  page.on("dialog", (dialog) => offences.push(`alert: ${dialog.message()}`) && dialog.dismiss());
  page.on("console", (message) => /Content.Security.Policy/.test(message.text()) && offences.push(message.text()));
  page.on("request", (request) => new URL(request.url()).origin === new URL(url).origin || offences.push(request.url()));
  test.after(async () => {
    await page.close();
    if (offences.length > 0) throw new Error(offences.join("\n"));
  });
  await page.goto(url);
  return page;
}

/**
 * Waits for a condition that has no event.
 * @param {() => Promise<boolean>} holds
 */
export async function eventually(holds) {
  const deadline = Date.now() + PATIENCE_MS;
  while (!(await holds())) {
    if (Date.now() > deadline) throw new Error(`never true: ${holds}`);
    await sleep(100);
  }
}
