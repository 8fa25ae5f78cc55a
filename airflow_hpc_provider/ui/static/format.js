// Figures and times in words. What is not known is the empty string.

export const count = (number) => number.toLocaleString("en");

export function span(seconds) {
  if (seconds == null) return "";
  const whole = Math.round(seconds);
  if (whole < 10) return `${seconds.toFixed(1)} s`;
  for (const [large, small, size, part] of [["d", "h", 86400, 3600], ["h", "min", 3600, 60], ["min", "s", 60, 1]]) {
    const rest = Math.floor((whole % size) / part);
    if (whole >= size) return `${Math.floor(whole / size)} ${large}${rest ? ` ${rest} ${small}` : ""}`;
  }
  return `${whole} s`;
}

export function size(bytes) {
  if (bytes == null) return "";
  const power = Math.min(Math.floor(Math.log2(Math.max(bytes, 1)) / 10), 4);
  return `${Number((bytes / 1024 ** power).toFixed(1))} ${["B", "kB", "MB", "GB", "TB"][power]}`;
}

export const percent = (share) => (share == null ? "" : `${Math.round(share * 100)}%`);

export function hours(amount) {
  if (amount == null) return "";
  return amount < 0.001 ? "< 0.001" : amount.toLocaleString("en", { maximumFractionDigits: amount < 10 ? 3 : 1 });
}

const CLOCK = new Intl.DateTimeFormat("en", {
  month: "short", day: "numeric", hour: "2-digit", minute: "2-digit", hourCycle: "h23", timeZoneName: "short",
});

export const moment = (at) => (at ? CLOCK.format(at * 1000) : "");

/** A log as a terminal would leave it: without colour codes, and with only the last form of a redrawn line. */
export function terminalText(text) {
  const lines = text.replace(/\x1b\[[0-?]*[ -/]*[@-~]/g, "").split("\n");
  return lines.map((line) => line.split("\r").findLast(Boolean) ?? "").join("\n").trimEnd();
}
