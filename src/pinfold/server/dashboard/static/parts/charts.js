// A session's processor and memory use, drawn small for a list and large for its own page.

import { EXTRAS, get } from "../lib/api.js";
import { html, useState } from "../lib/html.js";
import { useLive } from "../lib/live.js";
import { MIB, formatDuration, formatSize } from "../lib/units.js";

const POLL_MS = 3000;
const [WIDTH, HEIGHT] = [100, 40];

const MEASURES = {
  CPU: {
    read: (sample) => sample.cpus,
    limit: (session) => session.vcpus,
    format: (cpus) => `${Math.round(100 * cpus)}%`,
    least: 0.25,
  },
  Memory: {
    read: (sample) => sample.memoryBytes,
    limit: (session) => session.memory * MIB,
    format: formatSize,
    least: 16 * MIB,
  },
};

/** A Map from each of those names that is running to its session's samples. */
export function useActivity(names, samples) {
  const { data } = useLive(
    async () => (names.length ? get(`${EXTRAS}/activity`, { name: names, samples }) : null),
    names,
    { every: POLL_MS, still: true },
  );
  return new Map(data?.sessions.map((session) => [session.sandbox, session]));
}

/** Scaled to the power of two above the peak, or most sandboxes would draw a line on the floor. */
function plot(session, measure, leastSpanMs) {
  const { read, limit, least } = MEASURES[measure];
  const { samples } = session;
  const peak = Math.max(least, ...samples.map(read));
  const top = Math.max(peak, Math.min(limit(session), 2 ** Math.ceil(Math.log2(peak))));
  const end = samples.at(-1).time;
  const span = Math.max(leastSpanMs, end - samples[0].time);
  const points = samples.map((each) => [
    WIDTH * (1 - (end - each.time) / span),
    HEIGHT * (1 - read(each) / top),
  ]);
  return { points, top, span };
}

const Curve = ({ points }) =>
  html`<polygon points="${points[0][0]},${HEIGHT} ${points.join(" ")} ${WIDTH},${HEIGHT}" />
    <polyline points=${points.join(" ")} />`;

const BOX = { viewBox: `0 0 ${WIDTH} ${HEIGHT}`, preserveAspectRatio: "none" };

export function Sparkline({ session, measure }) {
  if (!session?.samples.length) return null;
  const { read, format } = MEASURES[measure];
  return html`<span class="sparkline ${measure.toLowerCase()}">
    <svg ...${BOX} aria-hidden="true"><${Curve} ...${plot(session, measure, 30_000)} /></svg>
    ${format(read(session.samples.at(-1)))}
  </span>`;
}

export function Chart({ session, measure }) {
  const [pointedAt, point] = useState(null);
  const { read, limit, format } = MEASURES[measure];
  if (!session?.samples.length) {
    return html`<figure class="chart">
      <figcaption><b>${measure}</b></figcaption>
      <div class="plot waiting">Waiting for the first sample…</div>
    </figure>`;
  }
  const { points, top, span } = plot(session, measure, 60_000);
  const after = pointedAt === null ? -1 : points.findIndex(([x]) => x >= pointedAt);
  const [sample, [x]] = [session.samples.at(after), points.at(after)];
  const follow = ({ currentTarget, clientX }) => {
    const { left, width } = currentTarget.getBoundingClientRect();
    point((WIDTH * (clientX - left)) / width);
  };
  const peak = format(Math.max(...session.samples.map(read)));
  return html`<figure class="chart ${measure.toLowerCase()}">
    <figcaption>
      <b>${measure}</b>
      <span>
        ${after >= 0 && `${new Date(sample.time).toLocaleTimeString()}: `}
        <b>${format(read(sample))}</b> of ${format(limit(session))}
      </span>
    </figcaption>
    <div class="plot">
      <small>${format(top)}</small>
      <svg ...${BOX} role="img" aria-label="${measure} use, which peaked at ${peak}"
        onPointerMove=${follow} onPointerLeave=${() => point(null)}>
        <${Curve} points=${points} />
        ${after >= 0 && html`<line x1=${x} x2=${x} y1="0" y2=${HEIGHT} />`}
      </svg>
    </div>
    <div class="axis"><small>${formatDuration(span)} ago</small><small>now</small></div>
  </figure>`;
}
