// Number and text formatting.

export const capitalize = (text) => text[0].toUpperCase() + text.slice(1);

export const formatCount = (value) => Math.round(value).toLocaleString("en");

export function formatDuration(seconds) {
  if (seconds == null) return "–";
  if (seconds >= 1) return `${seconds.toFixed(seconds < 100 ? 1 : 0)} s`;
  return `${(seconds * 1000).toFixed(seconds < 0.01 ? 1 : 0)} ms`;
}

export function formatClock(seconds) {
  return `${Math.floor(seconds / 60)}:${String(Math.floor(seconds % 60)).padStart(2, "0")}`;
}
