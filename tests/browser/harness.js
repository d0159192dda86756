// Starts Baton and Chromium for the scenarios. Everything listens on loopback, on free ports.

import { execFileSync, spawn } from "node:child_process";
import { once } from "node:events";
import { createInterface } from "node:readline";
import { setTimeout as sleep } from "node:timers/promises";

import { chromium } from "playwright-core";

const PATIENCE_MS = 60_000;
const FREE_PORTS = ["--listen", "127.0.0.1:0", "--admin-listen", "127.0.0.1:0"];

/** @import { TestContext } from "node:test" */

export function launchChromium() {
  return chromium.launch({
    executablePath: process.env.CHROMIUM ?? execFileSync("which", ["chromium"], { encoding: "utf8" }).trim(),
    args: ["--disable-gpu", "--disable-quic", "--disable-background-networking", "--disable-component-update", "--disable-sync"],
  });
}

/**
 * Runs `baton demo` or `baton serve` until the test ends.
 * @param {TestContext} test
 * @param {string[]} args
 */
export async function startBaton(test, ...args) {
  const binary = process.env.BATON_BINARY ?? "../../target/debug/baton";
  const child = spawn(binary, [...args, ...FREE_PORTS], { env: {}, stdio: ["ignore", "pipe", "pipe"] });
  const exited = once(child, "exit");
  const kill = () => child.kill("SIGKILL") && exited;
  test.after(kill);

  // Both commands name the inference listener first, and the admin listener second.
  const [announcing, other] = args[0] === "demo" ? [child.stdout, child.stderr] : [child.stderr, child.stdout];
  other.resume();
  const urls = [];
  for await (const line of createInterface(announcing)) {
    urls.push(...(line.match(/http:\/\/127\.0\.0\.1:\d+/g) ?? []));
    if (urls.length >= 2) break;
  }
  announcing.resume();
  if (urls.length < 2) throw new Error(`baton ${args.join(" ")} did not start`);
  const [inference, admin] = urls;

  /**
   * @param {string} method
   * @param {string} path
   * @param {object} [body]
   */
  const call = async (method, path, body) => (await fetch(admin + path, { method, body: JSON.stringify(body) })).json();

  /**
   * Starts an answer that outlasts any test.
   * @param {string} id
   */
  const startLongChat = (id) =>
    fetch(`${inference}/v1/chat/completions`, {
      method: "POST",
      headers: { "content-type": "application/json", "x-baton-request-id": id },
      body: JSON.stringify({ model: "sim", messages: [{ role: "user", content: "Go on" }], max_tokens: 50_000, stream: true }),
    });

  return { admin, call, startLongChat, kill };
}

/**
 * Opens the dashboard. The test fails if the page throws, breaks its content security policy,
 * raises an alert, or asks another origin for anything.
 * @param {TestContext} test
 * @param {import("playwright-core").Browser} browser
 * @param {string} admin
 * @param {import("playwright-core").BrowserContextOptions} options
 */
export async function openDashboard(test, browser, admin, options = {}) {
  const page = await browser.newPage({ viewport: { width: 1440, height: 900 }, ...options });
  page.setDefaultTimeout(PATIENCE_MS);
  const offences = [];
  page.on("pageerror", (error) => offences.push(error.stack));
  page.on("dialog", (dialog) => offences.push(`alert: ${dialog.message()}`) && dialog.dismiss());
  page.on("console", (message) => /Content.Security.Policy/.test(message.text()) && offences.push(message.text()));
  page.on("request", (request) => request.url().startsWith(`${admin}/`) || offences.push(request.url()));
  test.after(async () => {
    await page.close();
    if (offences.length > 0) throw new Error(offences.join("\n"));
  });
  await page.goto(admin);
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
