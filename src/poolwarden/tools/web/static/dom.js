// DOM helpers. They insert strings as text nodes, never as markup.

export const getElement = (id) => document.getElementById(id);

export function createElement(tag, className = "", ...children) {
  const node = document.createElement(tag);
  if (className) node.className = className;
  node.append(...children);
  return node;
}

// Skips unchanged text, which preserves the selection and avoids screen reader announcements.
export function setText(node, text) {
  if (node.textContent !== text) node.textContent = text;
}

export function setChildren(node, children) {
  const isUnchanged = (child, index) => child.isEqualNode(node.children[index]);
  if (children.length !== node.children.length || !children.every(isUnchanged)) {
    node.replaceChildren(...children);
  }
}

export function setParagraphs(node, texts) {
  setChildren(node, texts.map((text) => createElement("p", "", text)));
  node.hidden = texts.length === 0;
}

// Reuses the existing children, since most persist from one frame to the next.
export function setChildCount(node, count, createChild) {
  while (node.children.length > count) node.lastChild.remove();
  while (node.children.length < count) node.append(createChild());
  return [...node.children];
}
