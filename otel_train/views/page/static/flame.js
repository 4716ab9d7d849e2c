// The flame graph of the mean step. Its boxes are buttons, so the keyboard reaches them too.

const FLAME_ROW_PX = 26;
const NARROWEST_SHARE = 0.002;

function drawFlame() {
  const ms = sum(data.flame.map((phase) => phase.ms));
  const root = { name: "sampled phases", full: "All sampled phases", ms, children: data.flame };
  const detail = (node) => `${node.full}: ${duration(node.ms)} a step, ${((100 * node.ms) / ms).toFixed(1)}%.`;

  function box(path, left, width) {
    const node = path.at(-1);
    const colour = COLOURS.get(path[1]?.name) ?? "var(--faint)";
    const explain = () => (element("flame-detail").textContent = detail(node));
    const properties = {
      textContent: `${node.name}, ${duration(node.ms)}`,
      title: detail(node),
      onmouseenter: explain,
      onfocus: explain,
      onclick: () => widen(path)[path.length - 1].focus(),
    };
    return make("button", properties, {
      left: `${100 * left}%`,
      width: `${100 * width}%`,
      top: `${FLAME_ROW_PX * (path.length - 1)}px`,
      background: `color-mix(in srgb, ${colour} ${path.length === 2 ? 45 : 30}%, var(--paper))`,
    });
  }

  function boxes(path, left, width) {
    const node = path.at(-1);
    const found = [box(path, left, width)];
    for (const child of node.children) {
      const its = (width * child.ms) / node.ms;
      if (its >= NARROWEST_SHARE) found.push(...boxes([...path, child], left, its));
      left += its;
    }
    return found;
  }

  function widen(path) {
    const above = path.slice(0, -1).map((_, at) => box(path.slice(0, at + 1), 0, 1));
    const all = [...above, ...boxes(path, 0, 1)];
    element("flame").replaceChildren(...all);
    return all;
  }

  widen([root]);
}
