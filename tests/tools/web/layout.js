// An expression that lists the page's layout faults.
(() => {
  const faults = [];
  const { scrollWidth, clientWidth } = document.documentElement;
  if (scrollWidth > clientWidth) faults.push(`scrollWidth ${scrollWidth} > clientWidth ${clientWidth}`);
  const card = document.querySelector("#overview").getBoundingClientRect();
  const boxes = [...document.querySelectorAll("#metrics :is(dt, dd)")].map((node) => {
    const range = new Range();
    range.selectNodeContents(node);
    return { text: node.textContent, box: range.getBoundingClientRect() };
  });
  for (const { text, box } of boxes) {
    if (box.right > card.right - 4) faults.push(`${text} overflows its card`);
    for (const other of boxes) {
      const isNextInRow = Math.abs(other.box.top - box.top) < 4 && other.box.left > box.left;
      if (isNextInRow && other.box.left - box.right < 8) faults.push(`${text} touches ${other.text}`);
    }
  }
  return faults;
})()
