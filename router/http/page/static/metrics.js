// One reading of /metrics, and what happened between two.

const SAMPLE = /^baton:(\w+)\{(.*)\} (\S+)$/gm;
const LABEL = /(\w+)="((?:[^"\\]|\\.)*)"/g;
const unescaped = (text) => text.replace(/\\(.)/g, (_, letter) => (letter === "n" ? "\n" : letter));

export class Reading {
  #series = new Map(); // by name, then by the labels as they were written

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

  /** Of what a histogram gained, interpolated inside a bucket as Prometheus does. NaN if it gained nothing. */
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

  #changes(name, earlier) {
    return [...(this.#series.get(name) ?? [])].map(([written, { labels, value }]) => {
      const before = earlier.#series.get(name)?.get(written)?.value ?? value; // its worker was silent then
      return { labels, value: value < before ? value : value - before }; // a restart begins at zero
    });
  }
}

const total = (samples) => samples.reduce((sum, { value }) => sum + value, 0);
