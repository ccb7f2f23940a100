// One reading of /metrics, and what happened between two.

const SAMPLE = /^baton:(\w+)\{(.*)\} (\S+)$/gm;
const LABEL = /(\w+)="((?:[^"\\]|\\.)*)"/g;
const unescaped = (text) => text.replace(/\\(.)/g, (_, letter) => (letter === "n" ? "\n" : letter));

export class Reading {
  #series = new Map(); // by name, then by the labels as they were written
  #counters = new Map(); // each series as it was last seen, and how much it has grown since the first reading

  constructor(text, time) {
    this.time = time;
    for (const [, name, written, value] of text.matchAll(SAMPLE)) {
      const labels = Object.fromEntries([...written.matchAll(LABEL)].map(([, key, each]) => [key, unescaped(each)]));
      if (!this.#series.has(name)) this.#series.set(name, new Map());
      this.#series.get(name).set(written, { labels, value: Number(value) });
    }
  }

  samples(name) {
    return [...(this.#series.get(name)?.values() ?? [])];
  }

  sum(name, role) {
    return total(this.samples(name).filter(({ labels }) => !role || labels.role === role));
  }

  /** How much a counter has grown since an earlier reading. */
  growth(name, earlier) {
    return total(this.#changes(name, earlier));
  }

  rate(name, earlier) {
    return this.growth(name, earlier) / (this.time - earlier.time);
  }

  /** Returns a quantile of what a histogram has gained, interpolated as Prometheus does. It is NaN if there is no gain. */
  quantile(name, share, earlier) {
    const counts = new Map();
    for (const { labels, value } of this.#changes(`${name}_bucket`, earlier)) {
      const bound = labels.le === "+Inf" ? Infinity : Number(labels.le);
      counts.set(bound, (counts.get(bound) ?? 0) + value);
    }
    const rank = share * counts.get(Infinity);
    let [low, below] = [0, 0];
    for (const [high, count] of rank ? [...counts].sort(([a], [b]) => a - b) : []) {
      if (count >= rank) return high === Infinity ? low : low + ((high - low) * (rank - below)) / (count - below);
      [low, below] = [high, count];
    }
    return NaN;
  }

  /** Takes over the previous reading's counters, so that they add up across a silent or restarted process. */
  follow(previous) {
    this.#counters = new Map(previous?.#counters);
    const restarts = new Map(this.samples("worker_restarts_total").map(({ labels, value }) => [labels.worker, value]));
    for (const [name, series] of this.#series) {
      for (const [written, { labels, value }] of series) {
        const last = this.#counters.get(name + written) ?? { value, grown: 0 };
        const wasGone = !previous?.#series.get(name)?.has(written);
        const restarted = value < last.value || (wasGone && restarts.get(labels.worker) > last.restarts);
        const grown = last.grown + value - (restarted ? 0 : last.value);
        this.#counters.set(name + written, { name, labels, value, grown, restarts: restarts.get(labels.worker) });
      }
    }
    return this;
  }

  #changes(name, earlier) {
    return [...this.#counters]
      .filter(([, counter]) => counter.name === name)
      .map(([key, { labels, grown }]) => ({ labels, value: grown - (earlier.#counters.get(key)?.grown ?? 0) }));
  }
}

const total = (samples) => samples.reduce((sum, { value }) => sum + value, 0);
