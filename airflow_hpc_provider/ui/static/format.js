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

/** A site may let a job use more than it was given, which is no greater efficiency. */
export const percent = (share) => (share == null ? "" : `${Math.round(Math.min(share, 1) * 100)}%`);

export function hours(amount) {
  if (amount == null) return "";
  return amount < 0.001 ? "< 0.001" : amount.toLocaleString("en", { maximumFractionDigits: amount < 10 ? 3 : 1 });
}

/** Six digits at most, for an objective. */
export function amount(number) {
  if (number == null) return "";
  const rounded = Number(number.toPrecision(6));
  if (Number.isInteger(number) && Math.abs(number) < 1e9) return String(number);
  return rounded && (Math.abs(rounded) < 1e-3 || Math.abs(rounded) >= 1e9) ? rounded.toExponential() : String(rounded);
}

const PARTS = { month: "short", day: "numeric", hour: "2-digit", minute: "2-digit", hourCycle: "h23", timeZoneName: "short" };
let clock;

/** Airflow's page keeps the user's choice in the browser. With none, both show the browser's own zone. */
export function followTimeZone() {
  try {
    clock = new Intl.DateTimeFormat("en", { ...PARTS, timeZone: JSON.parse(localStorage.getItem("timezone")) ?? undefined });
  } catch {
    clock = new Intl.DateTimeFormat("en", PARTS);
  }
}

export const timeZone = () => clock.resolvedOptions().timeZone;

export const moment = (at) => (at ? clock.format(at * 1000) : "");

/** A log as a terminal would leave it: without colour codes, and with only the last form of a redrawn line. */
export function terminalText(text) {
  const lines = text.replace(/\x1b\[[0-?]*[ -/]*[@-~]/g, "").split("\n");
  return lines.map((line) => line.split("\r").findLast(Boolean) ?? "").join("\n").trimEnd();
}
