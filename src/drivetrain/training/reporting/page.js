"use strict";

function draw(plot) {
  const { traces, log, legend } = JSON.parse(plot.nextElementSibling.textContent);
  const colour = (name) => getComputedStyle(plot).getPropertyValue(name);
  const named = traces.filter((trace) => trace.showlegend !== false).length;
  const axis = { gridcolor: colour("--rule"), zeroline: false, automargin: true, ticklabelstandoff: 4 };
  const lastStep = Math.max(...traces.flatMap((trace) => trace.x.slice(-1)));
  const layout = {
    margin: { l: 44, r: 10, t: 12, b: 24 },
    font: { family: getComputedStyle(plot).fontFamily, size: 11, color: colour("--faint") },
    paper_bgcolor: colour("--card"),
    plot_bgcolor: colour("--card"),
    xaxis: { ...axis, hoverformat: ",.0f", ...(lastStep < 8 && { dtick: 1 }) },
    yaxis: {
      ...axis,
      ...(log && { type: "log", minorloglabels: "complete", nticks: 6 }),
      exponentformat: traces.some((trace) => trace.y.some((y) => y >= 1e4)) ? "B" : "e",
      minexponent: 4,
      separatethousands: true,
      hoverformat: ",.6~g",
    },
    yaxis2: { overlaying: "y", range: [0, 1], visible: false, fixedrange: true },
    showlegend: legend && named > 1,
    legend: { orientation: "h", x: 0, y: 0, yref: "container", yanchor: "bottom", tracegroupgap: 0 },
    barmode: "stack",
    hovermode: "closest",
    hoverlabel: { namelength: -1 },
    // On a touch screen, a drag must still scroll the page.
    dragmode: matchMedia("(pointer: coarse)").matches ? false : "zoom",
  };
  return Plotly.newPlot(plot, traces, layout, { responsive: true, displayModeBar: false, showTips: false });
}

async function drawAll() {
  for (const plot of document.querySelectorAll(".plot")) {
    await draw(plot);
    await new Promise((resolve) => setTimeout(resolve)); // lets the browser show the plots so far
  }
  document.body.classList.add("drawn");
}

drawAll();
matchMedia("(prefers-color-scheme: dark)").addEventListener("change", drawAll);
