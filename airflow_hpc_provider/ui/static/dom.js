// Builds elements. A string only ever becomes a text node, so nothing that a job names or prints can be markup.

export const byId = (id) => document.getElementById(id);

/** `el("span.dot.queued", {title}, "text", child)`. Empty children are left out. */
export function el(selector, properties = {}, ...children) {
  const [tag, ...classes] = selector.split(".");
  const element = Object.assign(document.createElement(tag), properties);
  element.classList.add(...classes);
  element.append(...present(children));
  return element;
}

/** The same for a drawing, whose elements take attributes. */
export function svg(selector, attributes = {}, ...children) {
  const [tag, ...classes] = selector.split(".");
  const element = document.createElementNS("http://www.w3.org/2000/svg", tag);
  for (const [name, value] of Object.entries(attributes)) element.setAttribute(name, value);
  element.classList.add(...classes);
  for (const child of present(children)) element.append(child);
  return element;
}

export const present = (children) => children.flat().filter((child) => child || child === 0);

/** Replaces the children only if they would differ, so that a refresh spares the focus and any selected text. */
export function fill(parent, ...children) {
  const fresh = present(children).map((child) => (child instanceof Node ? child : new Text(child)));
  const old = [...parent.childNodes];
  fresh.forEach((child, at) => {
    if (!old[at]) parent.append(child);
    else if (!old[at].isEqualNode(child)) {
      const focused = old[at] === document.activeElement;
      old[at].replaceWith(child);
      if (focused) child.focus({ preventScroll: true });
    }
  });
  old.slice(fresh.length).forEach((child) => child.remove());
}

export const dot = (status) => el(`i.dot.${status}`);
