// What the user has chosen in one task's tab, for as long as the browser's tab lives.

const keyOf = (name) => `hpc ${name} ${location.search}`;

export function recall(name) {
  try {
    return JSON.parse(sessionStorage.getItem(keyOf(name)));
  } catch {
    return null;
  }
}

export function remember(name, value) {
  try {
    sessionStorage.setItem(keyOf(name), JSON.stringify(value));
  } catch {
    // The browser may refuse to store anything.
  }
}
