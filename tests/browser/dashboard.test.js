// What an operator does with the dashboard, in Chromium, against the real binary.

import assert from "node:assert/strict";
import { mkdtemp, rm, writeFile } from "node:fs/promises";
import { tmpdir } from "node:os";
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
  for (let seen = 0; seen < 3; seen += 1) await page.waitForResponse(/\/stats\b/);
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

test("a drain can move what is running", async (t) => {
  const { page } = await demo(t);
  await button(page, "Drain decode-1").click();
  await page.getByLabel("Move running requests").selectOption("30s");
  const sent = page.waitForRequest((request) => request.method() === "DELETE");

  await button(page, "Drain and remove").click();

  assert.match((await sent).url(), /instances\/decode-1\?within=30s$/);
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

test("choosing a model changes the figures, the charts, the fleet and the findings", async (t) => {
  const baton = await startBaton(t, "serve");
  for (const [model, gap] of [["quick", "5ms"], ["slow", "400ms"]]) {
    for (const role of ["prefill", "decode"]) await baton.addEngine(`${model}-${role}`, role, "--model", model, "--token-gap", gap);
  }
  await Promise.all([...Array(6).fill("slow"), "quick"].map((model) => baton.chat({}, { model })));
  const page = await openDashboard(t, browser, baton.admin);
  const served = page.locator("#figures div", { hasText: "Served in all" }).locator("dd");
  const gaps = page.getByRole("figure", { name: "Time between tokens" });
  const axisTop = async () => parseFloat(await gaps.locator(".axis-top").textContent());
  const findings = page.getByRole("list", { name: "Findings" });
  await served.getByText("7").waitFor();

  await page.getByLabel("Model", { exact: true }).selectOption("slow");
  await served.getByText("6").waitFor();
  await findings.getByText(/Add decode instances/).waitFor();
  assert.ok((await axisTop()) >= 400);

  await button(page, "quick Ready").click();
  await served.getByText("1").waitFor();
  await page.getByText("1–1 of 1 on record").waitFor();
  assert.match(await findings.textContent(), /No findings/);
  assert.ok((await axisTop()) < 400);
  assert.deepEqual(await page.locator(".instance .name").allTextContents(), ["quick-prefill", "quick-decode"]);
});

test("a model's outage is put in words, on its badge and among the findings", async (t) => {
  const { baton, page } = await demo(t);
  await baton.addEngine("c", "hybrid", "--model", "coder");

  await button(page, "Pause c").click();

  await page.getByRole("status").getByText("It is the last active hybrid instance for coder").waitFor();
  await button(page, "coder Not serving").waitFor();
  await button(page, "sim Ready").waitFor();
  await page.getByText("coder: Requests get 503, because no instance is active").waitFor();
});

test("a double click acts once", async (t) => {
  const { baton, page } = await demo(t);
  await baton.chat({ "x-baton-request-id": "done" });
  const changes = [];
  page.on("request", (request) => request.method() === "GET" || changes.push(new URL(request.url()).pathname));
  /** The page has answered the first click before the second comes, which `between` may move. */
  const doubleClick = async (target, between) => {
    await target.click();
    await between();
    await page.mouse.down({ clickCount: 2 });
    await page.mouse.up({ clickCount: 2 });
    await twoRefreshes(page);
  };

  await doubleClick(button(page, "Pause prefill-0"), () => button(page, "Resume prefill-0").waitFor());
  await doubleClick(button(page, "Drain decode-0"), () => button(page, "Drain and remove").hover());
  await button(page, "Cancel").click();
  await doubleClick(button(page, "done"), () => page.getByRole("dialog").waitFor());

  assert.deepEqual(changes, ["/instances/prefill-0/pause"]);
  assert.ok(await page.getByRole("dialog", { name: "done" }).isVisible());
  await page.mouse.click(5, 5);
  await page.getByRole("dialog").waitFor({ state: "hidden" });
});

test("a row opens and stops its own record, though its name is in use again", async (t) => {
  const { baton, page } = await demo(t);
  await baton.chat({ "x-baton-request-id": "job" }, { model: "unknown" });
  const answer = (await baton.startLongChat("job")).text();
  const panel = page.getByRole("dialog", { name: "job" });

  await page.getByRole("cell", { name: "Client error" }).click();
  await panel.getByText("HTTP 404").waitFor();
  await panel.getByRole("button", { name: "Stop job" }).click({ force: true });
  await twoRefreshes(page);
  assert.equal((await baton.call("GET", "/requests/job")).status, "running");

  await page.keyboard.press("Escape");
  await page.getByRole("row", { name: "Running" }).getByRole("button", { name: "Stop job" }).click();
  assert.match(await answer, /request_stopped/);
});

test("the requests that a fault hurt are found, with their attempt and instance in sight at any width", async (t) => {
  const baton = await startBaton(t, "serve", "--policy", "round-robin");
  const survivor = "vllm-hybrid-deployment-7c9f8d6b5d-x2k4q-in-a-long-namespace";
  await baton.addEngine(survivor, "hybrid");
  await baton.chat();
  await (await baton.addEngine("doomed", "hybrid")).kill();
  for (const id of ["a", "b"]) await baton.chat({ "x-baton-request-id": id });

  for (const width of [1440, 900, 375]) {
    const page = await openDashboard(t, browser, baton.admin, { viewport: { width, height: 800 } });
    await page.getByText(survivor).last().waitFor();
    const path = page.getByRole("row", { name: "Attempt 2" }).first().getByRole("cell", { name: survivor });
    assert.ok(await path.evaluate((cell) => cell.clientWidth > 0 && cell.scrollWidth <= cell.clientWidth), `at ${width}`);

    await page.getByLabel("Attempts").selectOption("Retried or resumed");
    await eventually(async () => (await page.locator("td.id").count()) === (await page.getByText("Attempt 2").count()));
    assert.ok(await page.getByText("Attempt 2").first().isVisible());
  }
});

test("older requests are reached page by page, and new ones do not shift the pages", async (t) => {
  const { baton, page } = await demo(t);
  for (let index = 0; index < 30; index += 1) await baton.chat({ "x-baton-request-id": `r${index}` }, { max_tokens: 1 });
  await button(page, "r29").waitFor();

  await button(page, "Next").click();
  await baton.chat({ "x-baton-request-id": "later" });
  await twoRefreshes(page);

  assert.deepEqual(await page.locator("td.id").allTextContents(), ["r4", "r3", "r2", "r1", "r0"]);
  await button(page, "Previous").click();
  await button(page, "later").waitFor();
});

test("a request is found by its x-request-id, and an instance by its address", async (t) => {
  const { baton, page } = await demo(t);
  await baton.chat({ "x-baton-request-id": "ours", "x-request-id": "gateway-7" });
  await baton.chat();
  const { endpoints } = await baton.call("GET", "/instances/decode-1");

  await page.getByLabel("Filter instances").fill(new URL(endpoints[0].url).host);
  await page.getByLabel("by request id").fill("gateway-7");
  await page.keyboard.press("Enter");

  await page.getByRole("dialog", { name: "ours" }).waitFor();
  await eventually(async () => (await page.locator("td.id").allTextContents()).join() === "ours");
  assert.deepEqual(await page.locator(".instance .name").allTextContents(), ["decode-1"]);
});

test("draining the last of a role says what follows", async (t) => {
  const { baton, page } = await demo(t);
  const dialog = page.getByRole("dialog");
  for (const id of ["decode-0", "decode-1"]) {
    await button(page, `Drain ${id}`).click();
    assert.doesNotMatch(await dialog.innerText(), /last/);
    await button(page, "Drain and remove").click();
    await instance(page, id).waitFor({ state: "detached" });
  }

  await button(page, "Drain decode-2").click();

  assert.match(await dialog.innerText(), /last active decode instance for sim. Requests will get 503/);

  await button(page, "Cancel").click();
  const { endpoints } = await baton.call("GET", "/instances/decode-2");
  await baton.call("PUT", "/instances/unpaired", { role: "decode", url: endpoints[0].url, group: "next" });
  await instance(page, "unpaired").getByText("Active").waitFor();
  await button(page, "Drain decode-2").click();
  assert.match(await dialog.innerText(), /last active decode instance in its group for sim/);
});

test("the settings say when a change will not outlive a restart", async (t) => {
  const folder = await mkdtemp(`${tmpdir()}/baton-`);
  t.after(() => rm(folder, { recursive: true }));

  for (const flags of [[], ["--state-file", `${folder}/state.json`]]) {
    const page = await openDashboard(t, browser, (await startBaton(t, "serve", ...flags)).admin);
    await button(page, "Settings").click();

    assert.equal(/lost when it restarts/.test(await page.getByRole("dialog").innerText()), flags.length === 0);
  }
});

test("filters survive a reload, and those that make no sense are dropped", async (t) => {
  const { baton, page } = await demo(t);
  const menus = { "Request status": "failed", Order: "slowest", Instance: "decode-1", Model: "sim", "Instance state": "active" };
  const control = (label) => page.getByLabel(label, { exact: true });
  for (const [label, value] of Object.entries(menus)) await control(label).selectOption(value);
  await control("Filter instances").fill("decode");

  await page.reload();

  await page.getByText("No request matches the filters").waitFor();
  for (const [label, value] of Object.entries(menus)) assert.equal(await control(label).inputValue(), value);
  assert.equal(await page.locator(".instance").count(), 3);

  await page.goto(`${baton.admin}/?model=constructor&status=odd&sort=odd`);
  await page.getByText("Baton knows no model constructor").waitFor();
  await page.getByText("No requests yet").waitFor();
});

test("a link to a section scrolls to it", async (t) => {
  const baton = await startBaton(t, "demo");

  const page = await openDashboard(t, browser, `${baton.admin}/#requests`, { viewport: { width: 1440, height: 500 } });

  await page.getByText("No requests yet").waitFor();
  await eventually(async () => (await page.getByRole("heading", { name: "Requests", exact: true }).boundingBox()).y < 450);
});

test("a bad number is refused, and the setting stays", async (t) => {
  const { baton, page } = await demo(t);
  await baton.call("PATCH", "/settings", { batch_cap: 8 });
  await button(page, "Settings").click();

  for (const typed of ["abc", "1e", "0", "2.5", "0x10", "513"]) {
    await page.getByLabel("Batch cap").clear();
    await page.keyboard.type(typed);
    await button(page, "Apply").click();
    await page.getByText("The batch cap must be a whole number").waitFor();
  }

  assert.equal((await baton.call("GET", "/settings")).batch_cap, 8);
});

test("each tenant's usage is shown, its name stays text, and it leads to the tenant's requests", async (t) => {
  const baton = await startBaton(t, "serve", "--set", "tenant_header=x-team");
  await baton.addEngine("h", "hybrid");
  const name = "<img src=x> & co";
  await baton.chat({ "x-team": name, "x-baton-request-id": "theirs" }, { max_tokens: 17 });
  await baton.chat({ "x-team": "other" });
  const page = await openDashboard(t, browser, baton.admin);

  await page.getByRole("row", { name }).getByRole("cell", { name: "17", exact: true }).waitFor();
  await button(page, name).click();

  await eventually(async () => (await page.locator("#requests td.id").allTextContents()).join() === "theirs");
  assert.equal(await page.locator("img[src=x]").count(), 0);
});

test("a pool sleeps, takes new limits, and shows its reasons and a failed engine's log as text", async (t) => {
  const folder = await mkdtemp(`${tmpdir()}/baton-`);
  t.after(() => rm(folder, { recursive: true }));
  const command = ["/bin/sh", "-c", "echo '<img src=x onerror=alert(1)> is no model'; exit 1", "{port}"];
  const pool = `name = "night"\nrole = "hybrid"\nmodel = "sim"\nmax = 2\nlauncher = "process"\ncommand = ${JSON.stringify(command)}`;
  await writeFile(`${folder}/baton.toml`, `state_file = "${folder}/state.json"\n[[pools]]\n${pool}`);
  const baton = await startBaton(t, "serve", "--config", `${folder}/baton.toml`);
  const page = await openDashboard(t, browser, baton.admin);
  const card = page.locator(".pool");
  await page.getByRole("heading", { name: "Asleep" }).waitFor();
  await card.getByText("No request yet").waitFor();

  await page.getByLabel("Min of night").fill("1");
  await button(page, "Apply the limits of night").click();

  await card.getByText("0 → 1").waitFor();
  await card.getByText(/^Crash loop.*<img src=x/).waitFor();
  await card.getByRole("button", { name: /^night-/ }).first().click();
  await page.locator("#log-text").getByText("<img src=x onerror=alert(1)> is no model").waitFor();
});

test("an alias shows its models side by side, and takes new weights", async (t) => {
  const baton = await startBaton(t, "serve");
  await baton.addEngine("old", "hybrid", "--model", "v1");
  await baton.addEngine("new", "hybrid", "--model", "v2");
  await baton.call("PUT", "/aliases/org/coder", { models: { v1: 100, v2: 0, "<img src=x>": 0 } });
  await baton.chat({}, { model: "org/coder" });
  const page = await openDashboard(t, browser, baton.admin);
  /** @type {(model: string) => import("playwright-core").Locator} */
  const column = (model) => page.locator(".alias li", { has: page.getByRole("heading", { name: model, exact: true }) });
  await column("v1").locator("dl div", { hasText: /^Requests1$/ }).waitFor();
  await column("<img src=x>").getByText("Not runnable").waitFor();

  await page.getByLabel("Weight of v2 in org/coder").fill("300");
  await twoRefreshes(page);
  await button(page, "Apply the weights of org/coder").click();

  await column("v2").getByText("75%").waitFor();
  assert.deepEqual((await baton.call("GET", "/aliases/org/coder")).models, { v1: 100, v2: 300, "<img src=x>": 0 });
  assert.equal(await page.locator("img[src=x]").count(), 0);
});
