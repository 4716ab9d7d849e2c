// The flame graphs of the mean step and of the pauses. Their boxes are buttons, so the keyboard reaches them too.

const FLAME_ROW_PX = 26;
const NARROWEST_SHARE = 0.002;
const flame = { rank: undefined };

// Shows that rank's graphs, or with null the mean of the ranks.
function drawFlame(rank) {
  if (!data.flame.length || rank === flame.rank) return;
  flame.rank = rank;
  const graph = data.flame.find((each) => each.rank === rank) ?? data.flame[0];
  const whose = data.alone ? "" : graph.rank === null ? " of all ranks" : ` of rank ${rank}`;
  element("flame").replaceChildren(...graph.roots.map((root) => flameOf({ ...root, name: root.name + whose, full: root.full + whose })));
  element("flame-detail").textContent =
    graph.rank === rank || data.alone ? "" : `This page has no graph of rank ${rank} alone, only of the ranks with the most work.`;
}

function flameOf(root) {
  const area = make("div", {}, { position: "relative", marginBottom: "12px" });
  const detail = (node) => `${node.full}: ${duration(node.ms)}, ${((100 * node.ms) / root.ms).toFixed(1)}% of the ${root.name}.`;

  function box(path, left, width) {
    const node = path.at(-1);
    const colour = COLOURS.get(path.find((each) => each.phase)?.phase) ?? "var(--faint)";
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
      background: `color-mix(in srgb, ${colour} ${node.phase ? 45 : 30}%, var(--paper))`,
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
    area.replaceChildren(...all);
    area.style.height = `${Math.max(...all.map((each) => parseInt(each.style.top))) + FLAME_ROW_PX}px`;
    return all;
  }

  widen([root]);
  return area;
}
