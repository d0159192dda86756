// What an operator does with the dashboard, in Chromium, against the real binary.

import assert from "node:assert/strict";
import { after, test } from "node:test";

import { eventually, launchChromium, openDashboard, startBaton } from "./harness.js";

const browser = await launchChromium();
after(() => browser.close());

/** @import { Page } from "playwright-core" */

/** @type {(page: Page, name: string) => import("playwright-core").Locator} */
const button = (page, name) => page.getByRole("button", { name, exact: true });

/** @type {(page: Page, id: string) => import("playwright-core").Locator} */
const instance = (page, id) => page.locator(".instance", { has: button(page, id) });

/** @param {Page} page */
const focusedLabel = (page) => page.locator(":focus").getAttribute("aria-label");

/** @param {Page} page */
async function twoRefreshes(page) {
  for (let seen = 0; seen < 3; seen += 1) await page.waitForResponse("**/stats");
}

/**
 * @param {import("node:test").TestContext} t
 * @param {string[]} flags
 */
async function demo(t, ...flags) {
  const baton = await startBaton(t, "demo", ...flags);
  return { baton, page: await openDashboard(t, browser, baton.admin) };
}

test("load moves, charts fill, and rows hold still under the pointer", async (t) => {
  const { page } = await demo(t, "--traffic");
  await page.getByRole("heading", { name: "Ready", exact: true }).waitFor();

  const loads = new Set();
  await eventually(async () => loads.add(await instance(page, "decode-0").locator(".load").textContent()).size >= 3);
  await page.getByRole("figure", { name: "Time to first token" }).getByText(/\d\sm?s/).first().waitFor();
  await eventually(async () => (await page.locator(".blank:visible").count()) === 0);

  await page.locator("tbody").hover({ force: true });
  await page.getByText("Holding these rows").waitFor();
  const held = await page.locator("td.id").allTextContents();
  await twoRefreshes(page);
  assert.deepEqual(await page.locator("td.id").allTextContents(), held);
});

test("an instance is paused and resumed by keyboard, and the focus survives refreshes", async (t) => {
  const { baton, page } = await demo(t);

  await button(page, "Pause prefill-0").press("Enter");
  await instance(page, "prefill-0").getByText("Paused").waitFor();
  assert.equal((await baton.call("GET", "/instances/prefill-0")).state, "paused");
  await twoRefreshes(page);
  assert.equal(await focusedLabel(page), "Resume prefill-0");

  await page.keyboard.press("Space");
  await instance(page, "prefill-0").getByText("Active").waitFor();
});

test("a drain happens only once it is confirmed", async (t) => {
  const { baton, page } = await demo(t);
  await button(page, "Drain decode-1").click();
  await button(page, "Drain and remove").click();
  await instance(page, "decode-1").waitFor({ state: "detached" });

  for (const key of ["Escape", "Enter"]) {
    await button(page, "Drain decode-2").click();
    await page.keyboard.press(key);
  }
  await twoRefreshes(page);

  assert.equal((await baton.call("GET", "/instances/decode-2")).state, "active");
});

test("a running request shows its waterfall and can be stopped", async (t) => {
  const { baton, page } = await demo(t);
  const answer = (await baton.startLongChat("runaway")).text();

  await button(page, "runaway").click();
  const timeline = page.getByRole("list", { name: "Timeline" });
  await timeline.getByText("First token").waitFor();
  assert.match(await timeline.textContent(), /Prefill prefill-\d.*Decode decode-\d, running/);
  await page.keyboard.press("Escape");
  await button(page, "Stop runaway").click();

  await page.getByRole("cell", { name: "Stopped" }).waitFor();
  assert.match(await answer, /"error"/);
  assert.equal((await baton.call("GET", "/requests/runaway")).status, "stopped");
});

test("names stay text, and their controls reach the right instance", async (t) => {
  const { baton, page } = await demo(t);
  const { endpoints } = await baton.call("GET", "/instances/decode-0");

  for (const name of ["<img src=x onerror=alert(1)>", "a/b?c#d %2F"]) {
    const path = `/instances/${encodeURIComponent(name)}`;
    await baton.call("PUT", path, { role: "decode", url: endpoints[0].url, model: name, group: name });
    await instance(page, name).getByText("Active").waitFor();
    await button(page, name).click();
    await page.getByRole("dialog", { name }).getByRole("button", { name: "Pause" }).click();
    await page.getByText(`Paused ${name}`, { exact: true }).waitFor();
    await page.keyboard.press("Escape");
    assert.equal((await baton.call("GET", path)).state, "paused");
  }

  assert.equal(await page.locator("img[src=x]").count(), 0);
});

test("settings change only what was edited", async (t) => {
  const { baton, page } = await demo(t);
  await button(page, "Settings").click();
  await page.getByLabel("Policy").selectOption("round-robin");
  await page.getByLabel("Batch cap").fill("16");
  await baton.call("PATCH", "/settings", { priority_routing: true });

  await button(page, "Apply").click();

  await page.getByText("Settings applied").waitFor();
  const { policy, batch_cap, priority_routing } = await baton.call("GET", "/settings");
  assert.deepEqual([policy, batch_cap, priority_routing], ["round-robin", 16, true]);
});

test("the token is asked for until it is right, and the action then goes through", async (t) => {
  const { page } = await demo(t, "--admin-token", "open-sesame");
  const token = page.getByLabel("Token", { exact: true });
  await button(page, "Not now").click();
  await page.getByText("Request records are locked").waitFor();

  await button(page, "Pause decode-0").click();
  await token.fill("wrong");
  await token.press("Enter");
  await page.getByText("Baton did not accept that token").waitFor();
  await token.fill("open-sesame");
  await token.press("Enter");

  await instance(page, "decode-0").getByText("Paused").waitFor();
  await page.getByText("No requests yet").waitFor();
});

test("an empty router says so, and a lost connection is not passed off as live", async (t) => {
  const baton = await startBaton(t, "serve");
  const page = await openDashboard(t, browser, baton.admin);
  await page.getByText("No instances yet").waitFor();

  await page.context().setOffline(true);
  await page.getByRole("alert").getByText("Baton did not answer").waitFor();
  await page.getByRole("heading", { name: "Disconnected" }).waitFor();

  await page.context().setOffline(false);
  await page.getByRole("heading", { name: "Not serving" }).waitFor();
  await page.getByText("Live", { exact: true }).first().waitFor();
});

test("200 instances fit a phone's width, with those in trouble first and a filter for the rest", async (t) => {
  const baton = await startBaton(t, "demo");
  const { endpoints } = await baton.call("GET", "/instances/decode-0");
  for (let index = 3; index < 200; index += 1) {
    await baton.call("PUT", `/instances/decode-${index}`, { role: "decode", url: endpoints[0].url });
  }
  await baton.call("POST", "/instances/decode-150/pause");
  const page = await openDashboard(t, browser, baton.admin, { viewport: { width: 375, height: 700 } });
  const names = page.getByRole("list", { name: "Decode instances" }).locator(".name");

  await eventually(async () => (await names.count()) === 200);
  assert.equal(await names.first().textContent(), "decode-150");
  assert.equal(await page.evaluate("document.documentElement.scrollWidth"), 375);

  await page.getByLabel("Filter instances").fill("DECODE-177");
  assert.deepEqual(await names.allTextContents(), ["decode-177"]);
  await button(page, "Pause decode-177").waitFor();
});
