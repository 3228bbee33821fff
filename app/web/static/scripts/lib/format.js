/** Numbers and times as they are shown. */

const MISSING = "–";

export const count = (number) => number.toLocaleString("en");

export const counted = (number, noun) => `${count(number)} ${noun}${number === 1 ? "" : "s"}`;

/**
 * Three decimals, or two digits where those would make a small value look like zero. Under a
 * millionth, a value is as a rule the rounding error of a zero, and is shown as nearly that.
 */
export function figure(value) {
  if (value === null) return MISSING;
  if (value !== 0 && Math.abs(value) < 1e-6) return "≈0";
  const isSmall = value !== 0 && Math.abs(value) < 0.001;
  return (isSmall ? value.toPrecision(2) : value.toFixed(3)).replace(/^-/, "−");
}

/** A regression's unit is unknown, so no size is too small to matter. */
export function inOwnUnits(value) {
  return value === null ? MISSING : String(Number(value.toPrecision(5))).replace(/^-/, "−");
}

export function percent(probability) {
  if (probability === null) return MISSING;
  if (probability < 0.001) return "<0.1%";
  return probability > 0.999 ? ">99.9%" : `${(100 * probability).toFixed(1)}%`;
}

/** It rounds a half as the server's sentences do, or 92% would stand beside a bar of 93%. */
export function wholePercent(share) {
  const rounding = { maximumFractionDigits: 0, roundingMode: "halfEven" };
  return share === null ? MISSING : `${(100 * share).toLocaleString("en", rounding)}%`;
}

export function bytes(size) {
  const power = Math.min(3, Math.floor(Math.log10(size || 1) / 3));
  return `${Number((size / 1000 ** power).toFixed(1))} ${["bytes", "kB", "MB", "GB"][power]}`;
}

export function duration(seconds) {
  if (seconds < 90) return counted(Math.ceil(seconds), "second");
  if (seconds < 5400) return counted(Math.round(seconds / 60), "minute");
  return counted(Math.round(seconds / 3600), "hour");
}

export function moment(timestamp) {
  return new Date(timestamp).toLocaleString([], { dateStyle: "medium", timeStyle: "short" });
}

export const capitalised = (text) => text[0].toUpperCase() + text.slice(1);
