// Airflow's theme is a class on its own page. Outside it, the system's holds.

export function followTheme(redraw) {
  const host = frameElement?.ownerDocument.documentElement;
  const system = matchMedia("(prefers-color-scheme: dark)");
  const apply = () => {
    document.documentElement.classList.toggle("dark", host ? host.classList.contains("dark") : system.matches);
    document.documentElement.classList.toggle("framed", Boolean(host));
    redraw();
  };
  if (host) new MutationObserver(apply).observe(host, { attributeFilter: ["class"] });
  system.onchange = apply;
  apply();
}
