// Starts to read the task while the page's other modules are still on their way.

import { Source } from "./api.js";

export const source = new Source(new URLSearchParams(location.search));
export const firstReply = source.read();
// It is main.js that shows the error.
firstReply.catch(() => {});
