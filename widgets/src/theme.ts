/** Calls back with whether the host's theme is dark, now and on each change. Returns a way to stop. */
export function watchTheme(onChange: (isDark: boolean) => void): () => void {
  const system = matchMedia("(prefers-color-scheme: dark)");
  function look() {
    const { jpThemeLight, vscodeThemeKind, theme: ofMarimo } = document.body.dataset;
    const ofColab = document.documentElement.getAttribute("theme");
    const named = vscodeThemeKind ?? ofMarimo ?? ofColab;
    if (jpThemeLight) onChange(jpThemeLight === "false");
    else onChange(named ? !named.includes("light") : system.matches);
  }
  const observer = new MutationObserver(look);
  observer.observe(document.body, { attributes: true });
  observer.observe(document.documentElement, { attributes: true });
  system.addEventListener("change", look);
  look();
  return () => {
    observer.disconnect();
    system.removeEventListener("change", look);
  };
}
