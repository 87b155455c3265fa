// Swaps in a fresh copy of the page, keeping what the reader has opened, closed or selected.
let shown = document.querySelector("main").innerHTML;

async function refresh() {
  // Built from parts, because fetch refuses an address that holds a password.
  const response = await fetch(location.origin + location.pathname, { signal: AbortSignal.timeout(10000) });
  if (!response.ok) throw new Error(response.statusText);
  const page = new DOMParser().parseFromString(await response.text(), "text/html");
  const main = page.querySelector("main");
  if (main.innerHTML === shown || !getSelection().isCollapsed) return;
  shown = main.innerHTML;
  for (const card of main.querySelectorAll("details")) {
    card.open = document.getElementById(card.id)?.open ?? card.open;
  }
  document.title = page.title;
  document.querySelector("main").replaceWith(main);
}

(async () => {
  for (;;) {
    await new Promise((resolve) => setTimeout(resolve, 3000));
    document.getElementById("offline").hidden = await refresh().then(() => true, () => false);
  }
})();
