// The charts are drawn already. This adds hiding a run, and reading values under the pointer.
const names = [...document.querySelectorAll("#runs .name")].map((name) => name.textContent);
const reading = document.getElementById("reading");

for (const box of document.querySelectorAll("#runs input")) {
  box.addEventListener("change", () => {
    for (const trace of document.querySelectorAll(`[data-run="${box.value}"]`)) {
      trace.classList.toggle("off", !box.checked);
    }
  });
}

function element(tag, className, ...children) {
  const made = Object.assign(document.createElement(tag), { className });
  made.append(...children);
  return made;
}

function readNearest(trace, x) {
  trace.readings ??= JSON.parse(trace.dataset.readings);
  const [cx, cy, steps, value] = trace.readings.reduce((best, one) =>
    Math.abs(one[0] - x) < Math.abs(best[0] - x) ? one : best
  );
  const pointer = trace.querySelector(".pointer");
  pointer.setAttribute("cx", cx);
  pointer.setAttribute("cy", cy);
  return element(
    "div", trace.classList[0],
    element("span", "swatch"), element("b", "", value), names[trace.dataset.run],
    element("small", "", ` at step ${steps}`)
  );
}

for (const chart of document.querySelectorAll("svg")) {
  chart.addEventListener("pointermove", ({ clientX, clientY }) => {
    const { x } = new DOMPoint(clientX, clientY).matrixTransform(chart.getScreenCTM().inverse());
    const traces = [...chart.querySelectorAll("[data-run]:not(.off)")];
    reading.replaceChildren(...traces.map((trace) => readNearest(trace, x)));
    reading.hidden = !traces.length;
    const isOnTheLeft = clientX < innerWidth / 2;
    reading.style.left = isOnTheLeft ? `${clientX + 16}px` : "";
    reading.style.right = isOnTheLeft ? "" : `${innerWidth - clientX + 16}px`;
    reading.style.top = `${Math.min(clientY + 16, innerHeight - reading.offsetHeight - 8)}px`;
  });
  chart.addEventListener("pointerleave", () => (reading.hidden = true));
}
