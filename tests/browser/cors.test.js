// What a web page on another origin can and cannot read from the inference listener.

import assert from "node:assert/strict";
import { once } from "node:events";
import { createServer } from "node:http";
import { after, test } from "node:test";

import { launchChromium, startBaton } from "./harness.js";

const browser = await launchChromium();
after(() => browser.close());

/**
 * Opens an empty page on an origin of its own.
 * @param {import("node:test").TestContext} t
 */
async function openSite(t) {
  const server = createServer((_, response) => response.end("<title>Site</title>")).listen(0, "127.0.0.1");
  await once(server, "listening");
  const [origin, page] = [`http://127.0.0.1:${server.address().port}`, await browser.newPage()];
  t.after(() => page.close().then(() => server.close()));
  await page.goto(origin);

  /**
   * @param {string} inference
   * @param {string} key
   */
  const chat = (inference, key) =>
    page.evaluate(
      async ([url, key]) => {
        const headers = { "content-type": "application/json", authorization: `Bearer ${key}`, "x-stainless-lang": "js" };
        const body = JSON.stringify({ messages: [{ role: "user", content: "Hello" }], max_tokens: 3, stream: true });
        const response = await fetch(url, { method: "POST", headers, body }).catch(() => null);
        return response && { status: response.status, engine: response.headers.get("x-baton-hybrid"), text: await response.text() };
      },
      [`${inference}/v1/chat/completions`, key],
    );
  return { origin, chat };
}

test("a listed page reads streams, headers and refusals, and another page reads nothing", async (t) => {
  const [listed, other] = [await openSite(t), await openSite(t)];
  const baton = await startBaton(t, "serve", "--api-key", "sesame", "--set", `cors_origins=["${listed.origin}/"]`);
  await baton.addEngine("whole", "hybrid");

  const answer = await listed.chat(baton.inference, "sesame");

  assert.deepEqual([answer.status, answer.engine], [200, "whole"]);
  assert.match(answer.text, /\[DONE\]/);
  assert.match((await listed.chat(baton.inference, "wrong")).text, /invalid_api_key/);
  assert.equal(await other.chat(baton.inference, "sesame"), null);
});

test("by default no page is let in", async (t) => {
  const [site, baton] = [await openSite(t), await startBaton(t, "serve")];
  await baton.addEngine("whole", "hybrid");

  assert.equal(await site.chat(baton.inference, "any"), null);
});
