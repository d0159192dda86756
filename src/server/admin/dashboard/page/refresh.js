// Paces the page's refreshes: one at a time, once a second, and none while the tab is hidden.

const INTERVAL_MS = 1000;
let due = false;
let wake = () => {};

export function refreshNow() {
  due = true;
  wake();
}

/** @param {() => Promise<void>} refresh */
export async function keepRefreshing(refresh) {
  document.addEventListener("visibilitychange", refreshNow);
  for (;;) {
    due = false;
    if (!document.hidden) await refresh().catch(reportError);
    if (due) continue;
    await new Promise((resolve) => {
      wake = () => resolve(undefined);
      setTimeout(wake, INTERVAL_MS);
    });
  }
}
